"""`examples/finetune.py`, on a small random GPT-2 with a tokenizer of its own."""

import codecs
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import funcnn as fn
from tests.models import tiny
from tests.models.tiny import torch

tokenizers = pytest.importorskip("tokenizers")

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune.py"
_spec = importlib.util.spec_from_file_location("finetune", SCRIPT)
finetune = importlib.util.module_from_spec(_spec)
with mock.patch("sys.path", [str(SCRIPT.parent), *sys.path]):
    _spec.loader.exec_module(finetune)

TEXT = "".join(f"Café number {n} serves {n % 7} crêpes to Zoë.\n" + "\n\n" * (n % 2) for n in range(60))
SHORT_RUN = ["model", "text.txt", "--length", "16", "--lora", "2", "--steps", "2", "--out", "out"]


def arguments(folder, architecture="GPT2LMHeadModel", **options):
    """Makes a model and a text in `folder`, and gives the command line for them."""
    tiny.make(architecture, folder / "model", num_hidden_layers=1, **options)
    vocabulary = {letter: index for index, letter in enumerate(sorted(set(TEXT)), 3)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "model" / "tokenizer.json"))
    (folder / "text.txt").write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    return [str(folder / "model"), str(folder / "text.txt"), "--length", "16", "--lr", "0.01"]


def run(capsys, *argv):
    finetune.finetune(finetune.parse([*map(str, argv)]))
    return capsys.readouterr().out


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+  loss (\S+)", output)}


def held_out(output):
    return [float(value) for value in re.findall(r"Held-out loss \w+: (\S+)", output)]


def test_the_first_five_losses_and_the_export_equal_the_same_run_in_pytorch(tmp_path, capsys):
    output = run(capsys, *arguments(tmp_path), "--steps", 5, "--no-dropout", "--out", tmp_path / "out")
    reference = tiny.reopen(tmp_path / "model", "GPT2LMHeadModel")
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    documents = [[*tokenizer.encode(text).ids, 1] for text in TEXT.split("\n\n\n")[:-1]]
    rows, held = finetune.split(finetune.pack(documents, 16))

    def loss(model, rows):
        """Each piece of a document goes through the model alone."""
        pieces = np.split(rows["input_ids"].ravel(), np.flatnonzero(rows["position_ids"] == 0)[1:])
        pieces = [torch.tensor(piece[None]).long() for piece in pieces if len(piece) > 1]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in pieces)
        return total / np.count_nonzero(rows["position_ids"])

    before, want = loss(reference, held).item(), []
    opt = torch.optim.AdamW(reference.parameters(), lr=0.01)
    for step in range(5):
        opt.zero_grad()
        (value := loss(reference, finetune.batch_at(rows, step, 4, seed=0))).backward()
        opt.step()
        want.append(value.item())
    np.testing.assert_allclose(list(losses(output).values()), want, atol=1e-3)
    for model in (reference, tiny.reopen(tmp_path / "out" / "model", "GPT2LMHeadModel")):
        np.testing.assert_allclose(held_out(output), [before, loss(model, held).item()], atol=1e-3)
    assert "30 documents" in output and "tokens/s" in output and "Sample:" in output


def test_positions_start_again_with_each_document_and_each_row():
    rows = finetune.pack([[1, 2, 3], [4, 5, 6, 7], [8, 9]], 4)
    assert rows["input_ids"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert rows["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_a_document_has_the_start_token_and_one_end_token(template):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 3, "b": 4}, []))
    special = [("<s>", 2), ("</s>", 1)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    assert finetune.tokenize(tokenizer, "ab| |b", r"\|", [1, 5]) == [[2, 3, 4, 1], [2, 4, 1]]


def test_it_goes_on_after_ctrl_c_and_after_a_kill_as_if_never_stopped(tmp_path):
    argv = [*arguments(tmp_path), "--save-every", "3"]
    # Every run is a child, because this process compiles with other settings. They share their compilations.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def child(out, steps, sign=None, after=0):
        command = [sys.executable, SCRIPT, *argv, "--steps", str(steps), "--out", tmp_path / out]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, encoding="utf-8", env=cache | dict(os.environ)
        ) as process:
            output = ""
            while len(losses(output)) < after and (line := process.stdout.readline()):
                output += line
            if sign is not None:
                process.send_signal(sign)
            return losses(output + process.stdout.read()), process.wait()

    first, code = child("out", 100_000, signal.SIGINT, after=2)
    assert code == 130
    second, _ = child("out", 100_000, signal.SIGKILL, after=8)
    assert min(second) == max(first) + 1
    (third, _), (whole, _) = (child(out, max(second) + 3) for out in ("out", "whole"))
    assert min(third) > min(second)
    assert first | second | third == first | third | second == whole
    resumed, unbroken = (
        (tmp_path / out / "model/model.safetensors").read_bytes() for out in ("out", "whole")
    )
    assert resumed == unbroken


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a base model, a text, and a run of two steps in `out`."""
    folder = tmp_path_factory.mktemp("finished")
    arguments(folder)
    with contextlib.chdir(folder):
        finetune.finetune(finetune.parse(SHORT_RUN))
    return folder


def test_it_goes_on_from_a_folder_that_holds_an_adapter_too(finished, tmp_path, capsys):
    shutil.copytree(finished / "model", tmp_path / "model")
    shutil.copytree(finished / "out" / "adapter", tmp_path / "model", dirs_exist_ok=True)
    outputs = [
        run(capsys, model, finished / "text.txt", *SHORT_RUN[2:-1], tmp_path / str(number))
        for number, model in enumerate([tmp_path / "model", finished / "out" / "model"])
    ]
    np.testing.assert_allclose(*map(held_out, outputs), atol=1e-3)


def edit(name, old, new):
    return lambda: Path(name).write_bytes(Path(name).read_bytes().replace(old, new))


def other_weights():
    tensors = load_file("model/model.safetensors")
    save_file(
        tensors | {"transformer.wpe.weight": -tensors["transformer.wpe.weight"]}, "model/model.safetensors"
    )


def other_weights_and_no_digest():
    other_weights()
    with fn.checkpoint.Manager("out/checkpoints") as manager:
        extra = manager.extra()
        del extra["settings"]["base model"]
        manager.save(3, {}, extra)


REFUSALS = {
    "the base": (None, ["--out", "."], "overwrite the base model"),
    "a link to it": (lambda: os.symlink(".", "link"), ["--out", "link"], "overwrite the base model"),
    "another export": (lambda: shutil.rmtree("out/checkpoints"), [], "not from this run"),
    "weights": (other_weights, [], "another base model"),
    "no digest": (other_weights_and_no_digest, [], "another base model"),
    "configuration": (edit("model/config.json", b"gelu_new", b"relu"), [], "another base model"),
    "tokenizer": (edit("model/tokenizer.json", b'"Z"', b'"Y"'), [], "another base model"),
    "text": (edit("text.txt", b"Zo", b"Za"), [], "another text"),
    "rate": (None, ["--lr", "0.5"], "another lr"),
    "fewer steps": (None, ["--steps", "1"], "past step 1"),
}


@pytest.mark.parametrize(("change", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_it_overwrites_no_other_model_and_resumes_no_other_run(
    change, options, message, finished, tmp_path, monkeypatch
):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    if change:
        change()
    before = contents()
    with pytest.raises(SystemExit, match=message):
        finetune.finetune(finetune.parse(SHORT_RUN + options))
    assert contents() == before


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2LMHeadModel", "--mesh 2x2 --context 2 --fsdp --bfloat16 --fp8 --lora 4 --scan --remat"),
        ("T5ForConditionalGeneration", "--no-dropout --prompt Café --remat"),
    ],
)
def test_the_options_together_learn_and_export(architecture, options, tmp_path, capsys):
    argv = arguments(tmp_path, architecture)
    before, after = held_out(run(capsys, *argv, *options.split(), "--steps", 20, "--out", tmp_path / "out"))
    assert after < before - 0.1
    tiny.reopen(tmp_path / "out" / "model", architecture)
    assert (tmp_path / "out" / "adapter" / "adapter_config.json").exists() == ("--lora" in options)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (TEXT.encode("utf-32"), "utf-32"),
        (TEXT.replace("\n", "\r").encode("cp1252"), "cp1252"),
        (unicodedata.normalize("NFD", TEXT).encode(), "utf-8"),
    ],
    ids=["BOM", "UTF-16 and CRLF", "UTF-32", "Windows-1252 and CR", "decomposed accents"],
)
def test_text_reads_the_same_however_it_was_saved(data, encoding, tmp_path):
    (tmp_path / "text.txt").write_bytes(data)
    assert finetune.read_text(tmp_path / "text.txt", encoding) == TEXT


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", [], "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", [], "is empty"),
        (b"serves", [], "too short: it has 7 tokens, and --length 16 needs 32"),
        (b"PK\3\4\0\0", [], "not plain text"),
        (TEXT.encode() + b"\xe9", [], "cannot be read as utf-8.*0xe9.*--encoding"),
        (TEXT.encode("utf-16"), [], "cannot be read as utf-8"),
        (TEXT.encode(), ["--encoding", "klingon"], "unknown encoding"),
        (None, [], "Cannot read .*No such file"),
        (TEXT.encode(), ["--length", 65], "more than the 64 tokens"),
    ],
    ids=[
        "empty",
        "blank",
        "short",
        "binary",
        "a stray byte",
        "UTF-16",
        "no such encoding",
        "absent",
        "long sequences",
    ],
)
def test_unusable_input_gets_a_message(data, options, message, tmp_path, capsys):
    argv = arguments(tmp_path)
    (tmp_path / "text.txt").unlink()
    if data is not None:
        (tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        run(capsys, *argv, *options, "--out", tmp_path / "out")
