"""The training step of imported transformers models: `python -m benchmarks.imported [MODEL ...]`.

Every column takes the same float32 AdamW step from the same weights, without dropout, in one process after
`fn.configure_cpu()`, whose allocator PyTorch shares. torchax gets a column if it is installed.
"""

import argparse
import copy
import functools
import importlib.util
import math
import re
import sys
import time
from unittest import mock

import jax
import numpy as np
import optax
import torch
import transformers
from rich.console import Console
from rich.table import Table

import funcnn as fn
import funcnn.functional as F
from benchmarks.turns import race
from funcnn.models.imported import configured

RATE, CLASSES = 1e-4, 10
_BLOCKS = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# The class, its options, and the shape of a batch.
MODELS = {
    "llama": ("LlamaForCausalLM", {**_BLOCKS, "vocab_size": 4096, "num_key_value_heads": 2}, (8, 128)),
    "bert": ("BertForSequenceClassification", {**_BLOCKS, **_NO_DROPOUT, "vocab_size": 4096}, (8, 128)),
    "vit": ("ViTForImageClassification", {**_BLOCKS, "image_size": 128}, (16, 3, 128, 128)),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]},
        (16, 3, 96, 96),
    ),
}


def workload(name):
    """The PyTorch module, its inputs, and the labels."""
    architecture, options, shape = MODELS[name]
    kind, rng = getattr(transformers, architecture), np.random.default_rng(0)
    torch.manual_seed(0)
    module = kind(
        kind.config_class(**options, num_labels=CLASSES, architectures=[architecture], use_cache=False)
    )
    if module.main_input_name == "pixel_values":
        inputs = {"pixel_values": rng.standard_normal(shape, np.float32)}
    else:
        inputs = {"input_ids": rng.integers(1, options["vocab_size"], shape)}
    if name == "bert":
        inputs["attention_mask"] = (np.arange(shape[1]) < rng.integers(64, 129, (shape[0], 1))).astype(int)
    labels = (
        np.roll(inputs["input_ids"], -1, 1) if module.can_generate() else rng.integers(CLASSES, size=shape[0])
    )
    return module.train(), inputs, labels.ravel()


def funcnn_step(model, params, state, inputs, labels):
    def loss(model, batch):
        logits = jax.tree.leaves(model(**batch[0]))[0]
        return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), batch[1])

    opt = fn.optim.adamw(RATE)
    run, batch = fn.TrainState.create(params, opt, state=state), jax.device_put((inputs, labels))
    step = fn.train_step(model, loss, opt)

    def call():
        nonlocal run
        run, metrics = step(run, batch)
        return jax.block_until_ready((run.params, metrics["loss"]))[1]

    return call


def imported(module, inputs, labels):
    return funcnn_step(*fn.interop.from_torch(module), inputs, labels)


def own(module, inputs, labels):
    model = fn.models.from_config(module.config.to_dict())
    if isinstance(model, fn.interop.Imported):
        return None
    return funcnn_step(model, *fn.checkpoint.load_state_dict(model, module.state_dict()), inputs, labels)


def pytorch(module, inputs, labels):
    module = copy.deepcopy(module)
    opt = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    inputs, labels = {name: torch.tensor(value) for name, value in inputs.items()}, torch.tensor(labels)

    def call():
        opt.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(**inputs).logits.flatten(0, -2), labels)
        loss.backward()
        opt.step()
        return loss.item()

    return call


@functools.cache
def torchax_environment():
    """torchax 0.0.13 does not import beside PyTorch 2.13 unaided.

    It lists operators on named tensors, which are gone, and registers a decomposition that PyTorch now has.
    """
    lookup, unused = torch._ops.OpOverloadPacket.__getattr__, torch.ops.aten._cufft_clear_plan_cache.default

    def overload(packet, name):
        return unused if re.search("[dD]imname|names", name) else lookup(packet, name)

    for name in torch.ops.aten.grid_sampler_3d.overloads():
        torch._decomp.decomposition_table.pop(getattr(torch.ops.aten.grid_sampler_3d, name), None)
    with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", overload):
        return importlib.import_module("torchax").default_env()


def torchax(module, inputs, labels):
    environment, module = torchax_environment(), copy.deepcopy(module)
    with environment:
        module = module.to("jax")
    params, buffers = (
        {name: tensor.jax() for name, tensor in named}
        for named in (module.named_parameters(), module.named_buffers())
    )
    opt = optax.adamw(RATE, weight_decay=0.01)

    def loss(params, inputs, labels):
        with environment:
            tensors, inputs = environment.j2t_iso((params | buffers, inputs))
            logits = torch.func.functional_call(module, tensors, (), inputs).logits.jax()
        return optax.softmax_cross_entropy_with_integer_labels(logits.reshape(len(labels), -1), labels).mean()

    def update(run, batch):
        value, gradients = jax.value_and_grad(loss)(run[0], *batch)
        changes, moments = opt.update(gradients, run[1], run[0])
        return (optax.apply_updates(run[0], changes), moments), value

    run, batch = (params, opt.init(params)), jax.device_put((inputs, labels))
    step = jax.jit(update, donate_argnums=0)

    def call():
        nonlocal run
        run, value = jax.block_until_ready(step(run, batch))
        return value

    return call


COLUMNS = {"imported": imported, "own family": own, "PyTorch": pytorch, "torchax": torchax}


def measure(name, columns, seconds):
    """The seconds of each column's step. Exits if their first losses differ."""
    arguments, calls, losses = workload(name), {}, {}
    for column in columns:
        try:
            if call := COLUMNS[column](*arguments):
                losses[column], calls[column] = float(call()), call
        except Exception as error:
            if column != "torchax":
                raise
            print(f"torchax fails on {name}: {error!r:.200}")
    if not all(math.isclose(loss, losses["imported"], rel_tol=1e-3) for loss in losses.values()):
        sys.exit(f"The first losses of {name} differ: {losses}")
    return dict(zip(calls, race(list(calls.values()), seconds, rounds=5), strict=True))


def seconds_to_trace(layers=32):
    """From the configuration of Qwen3-8B's width to the lowered program of its gradient."""
    started = time.perf_counter()
    options = {"model_type": "qwen3", "num_hidden_layers": layers, "num_key_value_heads": 8}
    # from_config would build funcnn's own Qwen3.
    model = configured(fn.models.Config(options | {"intermediate_size": 12288}), {}, "Qwen3ForCausalLM", None)
    params, ids = jax.eval_shape(model.init, jax.random.key(0)), np.zeros((1, 2048), np.int32)
    state, built = model.init_state(), time.perf_counter()
    jax.jit(jax.grad(lambda params, ids: model.apply(params, ids, labels=ids, state=state).loss)).lower(
        params, ids
    )
    return built - started, time.perf_counter() - built


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} and trace; all by default")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each of a column's five turns")
    args = parser.parse_args()
    if unknown := set(args.models) - {*MODELS, "trace"}:
        parser.error(f"unknown models: {', '.join(unknown)}")
    fn.configure_cpu()
    columns = [name for name in COLUMNS if name != "torchax" or importlib.util.find_spec(name)]
    table = Table("model", *columns, title="Milliseconds a step, and in brackets as a multiple of imported")
    for name in (name for name in MODELS if name in (args.models or MODELS)):
        times = measure(name, columns, args.seconds)
        cells = {column: f"{1e3 * t:.0f} ({t / times['imported']:.2f})" for column, t in times.items()}
        table.add_row(name, *(cells.get(column, "") for column in columns))
    Console().print(table)
    if "trace" in args.models or not args.models:
        print(
            "A 32-layer decoder: {:.1f} s to import, {:.1f} s to trace and lower its gradient.".format(
                *seconds_to_trace()
            )
        )


if __name__ == "__main__":
    main()
