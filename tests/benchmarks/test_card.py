"""The command for a real GPU, as far as a CPU can take it."""

import json
import sys
import time

import jax
import numpy as np
import pytest

from benchmarks.card import __main__ as card
from benchmarks.card import kernels, llama, report
from benchmarks.card.worker import CONTESTANTS
from funcnn.ops.dispatch import KERNELS, Kernel, kernel
from funcnn.ops.projected_loss import together
from tests.kernels.cudnn import pretended_cudnn

FRESH = jax.make_user_context(None)
WORKER = """
import json, os, sys, time
for name in sys.argv[3:]:
    if name == "crashes":
        print("out of memory", flush=True)
        os._exit(3)
    time.sleep(60 * (name == "hangs"))
    found = {"device": "H100", "checks": ["right", "crashes"]} if name == "survey" else {}
    if "bfloat16" in name:
        found = {"seconds": 0.25, "first_step": 9, "peak_bytes": 2**35, "losses": [12, 11]}
    with open(sys.argv[1], "a") as file:
        print(json.dumps(found | {"size": json.loads(sys.argv[2])}), file=file)
"""


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(card, "WORKER", [sys.executable, "-c", WORKER])


def test_the_tiny_run_trains_the_same_model_in_every_library(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("flax")
    only = *CONTESTANTS, "packed, window", "FP8, delayed"
    assert card.main(["--tiny", "--only", *only, "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert "FAILED" not in (tmp_path / "results.md").read_text()
    for name in CONTESTANTS:
        tolerance = 0.05 if "FP8" in name else 0.005
        np.testing.assert_allclose(
            results[name]["losses"], results["Flax bfloat16"]["losses"], atol=tolerance
        )


def test_a_job_that_crashes_or_hangs_loses_no_other_result(scripted):
    results = card.work(["a", "crashes", "b", "hangs", "c"], llama.TINY, time.monotonic() + 5, {})
    errors = [result.get("error", "")[:13] for result in results.values()]
    assert errors == ["", "exit status 3", "", "stopped after", "no time was l"]
    assert results["crashes"]["log"] == "out of memory\n"


def test_a_failed_check_fails_the_run_after_the_timings(scripted, tmp_path):
    assert card.main(["--batch", "8", "--out", str(tmp_path)]) == "Failed: crashes"
    text = (tmp_path / "results.md").read_text()
    # 1.236 billion weights at 6 FLOPs, and attention at 0.40 billion, for each of 65,536 tokens a second.
    assert "| funcnn bfloat16 | 65,536 | 51.8% | 32.0 | 9 | 12.000 to 11.000 |" in text
    assert "1.00 times as fast as torch.compile bfloat16" in text
    assert "FAILED crashes: exit status 3 / out of memory" in text
    assert "%" not in report.markdown(json.loads((tmp_path / "results.json").read_text()), llama.Size(), "T4")


def test_the_checks_reach_every_cuda_form_and_cudnn_where_they_expect_it(monkeypatch):
    reached, chosen, found = set(), Kernel.chosen, []
    monkeypatch.setattr(
        Kernel, "chosen", lambda *args, **options: found.extend(chosen(*args, **options)) or ()
    )
    for name, check in kernels.checks(tiny=False).items():
        if not check.on_cpu:
            found.clear()
            # A context that is new to JAX keeps it from reusing the trace of an inner `jit`.
            with pretended_cudnn(), FRESH(object()):
                jax.eval_shape(check.function, *(jax.ShapeDtypeStruct(s, check.dtype) for s in check.shapes))
            forms = {form for form in found if form.platform == "cuda"}
            assert check.call != kernels.CUDNN or any(not form.exportable for form in forms), name
            reached |= forms
    # The others take effect only on several cards.
    alone = [form for each in KERNELS if each is not together for form in each.forms if not form.essential]
    assert reached == {form for form in alone if form.platform == "cuda"}


@pytest.mark.parametrize(
    "fault", [lambda y: y * 1.03, lambda y: y.at[7].set(0), lambda y: y.at[0, 0].set(np.nan)]
)
def test_a_wrong_kernel_is_caught(fault):
    doubled = kernel(lambda x: 2 * x)
    KERNELS.remove(doubled)
    doubled.register("cpu", forward=lambda x: fault(2 * x), backward=lambda _, g, x: (2 * g,))
    assert kernels.run(kernels.Check(doubled, [(8192, 8)]))["error"] == "it differs from its reference"
