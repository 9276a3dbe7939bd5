"""Fine-tunes a language model from the Hugging Face Hub on a text or on chats, and exports it for transformers.

    python examples/finetune.py [MODEL] [FILE] [--mesh 2x2] [--fsdp] [--bfloat16] [--fp8] [--lora 8]

The text's documents are packed into rows with no padding, and each sees only itself.
A .jsonl file has one chat a line, {"messages": [{"role": "user", "content": "..."}, ...]}. Chats are packed whole,
in the model's own template, and it learns only the answers.
Stop it at any time: the same command goes on from the last checkpoint.
"""

import argparse
import hashlib
import json
import re
import signal
import sys
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import finetune_chats as chats
import jax
import jax.numpy as jnp
import numpy as np
from finetune_texts import batch_at, pack, read_text, split, take, tokenize
from tokenizers import Tokenizer

import funcnn as fn

SEPARATOR = r"\n{3,}"
# A run can be resumed with more steps, on another mesh or with --remat, but not with any of these changed.
FIXED = ("model", "batch", "length", "lr", "lora", "fp8", "bfloat16", "no_dropout", "seed")
FIXED += ("scan", "separator")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def mesh_shape(text):
    if not re.fullmatch(r"[1-9]\d*[x×][1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected DATAxMODEL, such as 2x2, got {text!r}")
    return tuple(map(int, re.split("[x×]", text)))


def pattern(text):
    try:
        if re.compile(text).groups or re.match(text, ""):
            raise re.error("it has a capturing group, or matches the empty text")
    except re.error as error:
        raise argparse.ArgumentTypeError(f"cannot split at {text!r}: {error}") from None
    return text


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default="distilbert/distilgpt2", help="a Hub id or a folder (%(default)s)")
    add(
        "text", nargs="?", type=Path, help="a text, or chats in a .jsonl file (the Python language reference)"
    )
    add("--encoding", default="utf-8", help="the text's encoding (%(default)s)")
    add(
        "--separator",
        type=pattern,
        default=SEPARATOR,
        metavar="REGEX",
        help="what stands between documents (two blank lines)",
    )
    add("--steps", type=positive, default=30, help="optimizer steps in all (%(default)s)")
    add("--batch", type=positive, default=4, help="sequences a step (%(default)s)")
    add("--length", type=positive, default=128, help="tokens a sequence (%(default)s)")
    add("--skip-long", action="store_true", help="leave out chats that are longer than --length")
    add("--lr", type=float, help="AdamW's rate (1e-4, or 1e-3 with --lora)")
    add(
        "--mesh",
        type=mesh_shape,
        default=(1, 1),
        metavar="DATAxMODEL",
        help="devices, simulated on a CPU (1x1)",
    )
    add("--context", type=positive, default=1, metavar="WAYS", help="split each sequence over more devices")
    add("--fsdp", action="store_true", help="split the weights and moments over the data and context devices")
    add("--bfloat16", action="store_true", help="compute in bfloat16; the weights stay float32")
    add("--fp8", action="store_true", help="compute the blocks' linear layers in FP8")
    add("--lora", type=positive, metavar="RANK", help="train only low-rank adapters")
    add("--scan", action="store_true", help="compile one block for all layers")
    add("--remat", action="store_true", help="recompute each block in the backward pass, to save memory")
    add("--no-dropout", action="store_true", help="turn the model's dropout off")
    add("--seed", type=int, default=0, help="for the order of the data, dropout and the sample (%(default)s)")
    add("--save-every", type=positive, default=10, metavar="STEPS", help="between checkpoints (%(default)s)")
    add("--prompt", help="what the sample starts with, or answers (from the held-out text)")
    add(
        "--out",
        type=Path,
        help="for checkpoints and the export (a folder under runs/, named by the settings)",
    )
    args = parser.parse_args(argv)
    if args.lr is None:
        args.lr = 1e-3 if args.lora else 1e-4
    if args.length < 2:
        parser.error("--length needs 2 or more: a token, and the next to predict")
    if args.batch % args.mesh[0]:
        parser.error(f"--batch {args.batch} does not divide over the mesh's {args.mesh[0]} data devices")
    if args.length % args.context:
        parser.error(f"--length {args.length} does not divide over the {args.context} devices of --context")
    if args.out and re.match(r"\w\w+:/", args.out.as_posix()):
        parser.error(
            "--out needs a local or mounted folder, not a URL. Copy the result to a bucket afterwards"
        )
    if args.text is None and Path(args.model).is_file():
        parser.error(
            f"{args.model} is a file. Name the model first: finetune.py distilbert/distilgpt2 TEXT_FILE"
        )
    return args


def load_tokenizer(model):
    if "tokenizer.json" not in model.config.files:
        sys.exit(
            f"{model.config.source} has no tokenizer.json. transformers' AutoTokenizer can save one for it."
        )
    tokenizer = Tokenizer.from_buffer(model.config.files["tokenizer.json"])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def is_encoder_decoder(model):
    return hasattr(model, "decoder_start_token_id")


def loss(model, batch, reduction="mean"):
    """The loss of the next token. A model with no loss of its own reads a row as one text."""
    if hasattr(model, "loss"):
        return model.loss(**batch, reduction=reduction)
    ids = batch["input_ids"]
    if is_encoder_decoder(model):  # It reads half of the row, and writes the rest.
        source, targets = jnp.split(ids, [ids.shape[1] // 2], axis=1)
        logits = model(source, decoder_input_ids=model.shift_right(targets))
    else:
        logits, targets = model(ids[:, :-1]), batch.get("labels", ids)[:, 1:]
    return fn.sharding.vocab_parallel_cross_entropy(logits, targets, reduction=reduction)


def prepare(model, params, plan, args):
    """The model to train, as the options ask, and its parameters."""
    if args.fp8:
        model = fn.fp8.convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    if args.lora:
        model = fn.lora(model, lambda _, name: name != "lm_head", rank=args.lora, alpha=2 * args.lora)
        params = model.init(jax.random.key(args.seed), sharding=plan, reuse=params)
    if args.bfloat16:
        model = fn.autocast(model, jnp.bfloat16)
    if args.no_dropout:
        model = fn.eval_mode(model, "*")
    return model, params


def evaluator(model, state, rows, plan, size):
    """A function from parameters to their mean loss on `rows`."""
    token_losses = jax.jit(lambda params, batch: model.apply(params, batch, "none", state=state, method=loss))
    count = len(rows["input_ids"])
    # Repeated rows fill the last batch, and are cut off again.
    batches = [take(rows, np.arange(start, start + size) % count) for start in range(0, count, size)]

    def evaluate(params):
        losses = np.concatenate([token_losses(params, plan.shard_batch(batch)) for batch in batches])[:count]
        if "labels" in rows:
            return float(losses.sum() / np.count_nonzero(rows["labels"] != chats.IGNORED))
        # Nothing predicts the first token of a document.
        return float(losses.mean(where=rows["position_ids"] > 0 if hasattr(model, "loss") else True))

    return evaluate


def train(run, step, rows, plan, save, args):
    """Runs the remaining steps. Ctrl-C lets the current one finish, saves it and exits."""
    stop = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: stop.set())
    for index in range(int(run.step), args.steps):
        started = time.perf_counter()
        run, metrics = step(run, plan.shard_batch(batch_at(rows, index, args.batch, args.seed)))
        value, seconds = float(metrics["loss"]), time.perf_counter() - started
        if not np.isfinite(value):
            sys.exit(f"The loss of step {index + 1} is {value}. Try a smaller --lr.")
        rate = args.batch * args.length / seconds
        print(
            f"step {index + 1:>{len(str(args.steps))}}/{args.steps}  loss {value:.4f}  {rate:,.0f} tokens/s"
        )
        stopping = stop.is_set()
        if stopping or (index + 1) % args.save_every == 0 or index + 1 == args.steps:
            save(index + 1, run)
        if stopping:
            raise KeyboardInterrupt
    signal.signal(signal.SIGINT, previous)
    return run


def sample(model, params, state, tokenizer, prompt, args):
    limit = getattr(model, "max_length", None) or 1024
    ids = prompt[-(limit // 2) :]
    tokens = fn.models.generate(
        model, params, [ids], min(48, limit // 2), state=state, top_p=0.9, rng=jax.random.key(args.seed)
    )
    return tokenizer.decode((ids if is_encoder_decoder(model) else []) + tokens[0].tolist())


def text_data(text, model, tokenizer, args):
    """What the file holds in words, the rows to train on and to hold out, and the ids of the sample's prompt."""
    documents = tokenize(tokenizer, text, args.separator, model.config.get("eos_token_id"))
    rows, held = split(pack(documents, args.length))
    prompt = tokenizer.encode(args.prompt).ids if args.prompt else held["input_ids"][0, :12].tolist()
    summary = f"{len(documents):,} documents, with {rows['input_ids'].size:,} tokens to train on"
    return f"{summary} and {held['input_ids'].size:,} held out", rows, held, prompt


def chat_data(found, template, model, tokenizer, args):
    """As `text_data`. A model with no loss of its own cannot keep documents apart, so it gets one in a row."""
    if is_encoder_decoder(model):
        sys.exit(f"Chats need a decoder-only model, and {args.model} has an encoder too.")
    documents = chats.tokenize_chats(args.text, found, template, tokenizer)
    documents = chats.fitting(args.text, documents, args.length, args.skip_long)
    parts = chats.split_chats(documents)
    rows, held = (chats.pack_chats(part, args.length, together=hasattr(model, "loss")) for part in parts)
    chat = found[parts[1][0].line]
    count = chats.answers(chat["messages"])[0]
    if args.prompt:
        chat, count = {"messages": [{"role": "user", "content": args.prompt}]}, 1
    prompt = tokenizer.encode(chats.written(template, chat, count, prompting=True), add_special_tokens=False)
    sizes = [np.count_nonzero(part["labels"] != chats.IGNORED) for part in (rows, held)]
    summary = (
        f"{len({one.line for one in documents}):,} chats, with {sizes[0]:,} tokens of answers to train on"
    )
    return f"{summary} and {sizes[1]:,} held out", rows, held, prompt.ids


def load(args):
    """The plan, the model, its parameters and buffers, and its tokenizer."""
    try:
        mesh = fn.sharding.mesh(data=args.mesh[0], context=args.context, model=args.mesh[1])
        plan = fn.sharding.Plan(mesh, fsdp=("data", "context") if args.fsdp else None, context_axis="context")
        model, params, state = fn.models.from_pretrained(
            args.model, sharding=plan, scan=args.scan, remat=args.remat
        )
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    if not hasattr(model, "prefill"):
        sys.exit(f"{args.model} is a {type(model).__name__}, which writes no text. Try a GPT-2, Llama or T5.")
    if args.length > (getattr(model, "max_length", None) or args.length):
        sys.exit(
            f"--length {args.length} is more than the {model.max_length} tokens that {args.model} allows."
        )
    if any(key.endswith(".lora_A.weight") for key in fn.checkpoint.state_dict(model, params)):
        model, params = fn.merge_lora(model, params)  # The folder held an adapter too.
    return plan, model, params, state, load_tokenizer(model)


def digest(model, params):
    """Changes with the model's configuration, tokenizer and weights, but not with the mesh."""
    found = hashlib.sha256(json.dumps(dict(model.config), sort_keys=True).encode())
    found.update(model.config.files["tokenizer.json"])
    for array in fn.checkpoint.state_dict(model, params).values():
        found.update(np.ascontiguousarray(array))
    return found.hexdigest()


def check_exports(out, base, resuming):
    """Exits if an export would replace the base model, or anything that this run did not write."""
    base = Path(base).expanduser()
    for folder in (out / "model", out / "adapter"):
        if folder.exists() and base.exists() and folder.samefile(base):
            sys.exit(f"The export to {folder} would overwrite the base model. Change --out.")
        if not resuming and (folder.is_file() or any(folder.glob("*"))):
            sys.exit(f"The export would overwrite {folder}, which is not from this run. Change --out.")


def check_same_run(out, saved, settings, held_out_loss):
    """Exits unless the checkpoint's `extra` shows the same settings, text and base model."""
    if not isinstance(saved, dict) or "settings" not in saved:
        sys.exit(f"{out} holds another program's checkpoints. Change --out.")
    changed = [name for name, value in saved["settings"].items() if settings.get(name) != value]
    # Where a checkpoint has no digest, the loss before training tells the base model.
    if (
        not changed
        and "base model" not in saved["settings"]
        and abs(held_out_loss() - saved["before"]) > 1e-3
    ):
        changed = ["base model"]
    if changed:
        sys.exit(f"{out} holds a run with another {' and '.join(changed)}. Delete it, or change --out.")


def finetune(args):
    text = read_text(args.text, args.encoding) if args.text else "\n\n\n".join(topics.values())
    found = chats.read_chats(args.text, text) if args.text and chats.holds_chats(args.text, text) else None
    if args.skip_long if found is None else args.separator != SEPARATOR:
        sys.exit("--skip-long is only for chats, and --separator only for a text.")
    settings = {name: getattr(args, name) for name in FIXED} | {
        "text": hashlib.sha256(text.encode()).hexdigest()
    }
    out = args.out or Path(
        "runs", "finetune-" + hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    )
    out = out.expanduser()
    resuming = fn.checkpoint.Manager(out / "checkpoints").latest_step() is not None
    check_exports(out, args.model, resuming)

    plan, base, params, state, tokenizer = load(args)
    if found is None:
        summary, rows, held_out, prompt = text_data(text, base, tokenizer, args)
    else:
        template = chats.load_template(base.config)
        summary, rows, held_out, prompt = chat_data(found, template, base, tokenizer, args)
        settings["chat template"] = template.chat_template
    settings["base model"] = digest(base, params)
    print(f"{args.model}: {summary}. Writing to {out}.")
    model, params = prepare(base, params, plan, args)
    evaluate = evaluator(model, state, held_out, plan, args.batch)
    opt = fn.optim.adamw(args.lr)
    run = fn.TrainState.create(params, opt, state=state, rng=jax.random.key(args.seed), model=model)
    del params

    def unpacked_loss():
        """What a checkpoint without a digest recorded: its rows were cut from the text as one document."""
        whole = pack([tokenizer.encode(text, add_special_tokens=False).ids], args.length + 1)
        return evaluator(model, state, split(whole)[1], plan, args.batch)(run.params)

    with fn.checkpoint.Manager(out / "checkpoints", keep=2, model=model) as manager:
        if resuming:
            check_same_run(out, manager.extra(), settings, unpacked_loss)
        extra = {"settings": settings, "before": evaluate(run.params)}
        if resuming:
            run = manager.restore(like=run)
            if int(run.step) > args.steps:
                sys.exit(f"{out} holds a run that is past step {args.steps}. Raise --steps, or change --out.")
            print(f"Resuming after step {int(run.step)}.")
        print(f"Held-out loss before: {extra['before']:.4f}")
        step = fn.train_step(model, loss, opt)
        run = train(run, step, rows, plan, lambda number, run: manager.save(number, run, extra), args)
    print(f"Held-out loss after: {evaluate(run.params):.4f}")

    params = run.params
    if args.lora:
        fn.models.save_adapter(out / "adapter", model, params, run.state)
        print(f"Saved the adapters, for peft, to {out / 'adapter'}.")
        _, params = fn.merge_lora(model, params)
    fn.models.save_pretrained(out / "model", base, params, run.state)
    print(f"Saved the model, for transformers, to {out / 'model'}.")
    print(f"Sample:\n{sample(base, params, run.state, tokenizer, prompt, args)}")


def main():
    args = parse(sys.argv[1:])
    fn.configure_cpu(devices=args.mesh[0] * args.context * args.mesh[1])
    # A log shows each step at once, and a console that lacks a character of the sample does not fail on it.
    sys.stdout.reconfigure(line_buffering=True, errors="replace")
    try:
        finetune(args)
    except KeyboardInterrupt:
        print("Stopped. Run the same command to go on.")
        sys.exit(130)


if __name__ == "__main__":
    main()
