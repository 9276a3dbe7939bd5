"""The real cuDNN builds every graph that attention asks of it. It needs no card: docs/attention.md has the recipe."""

from contextlib import contextmanager
from ctypes import CDLL
from importlib import metadata
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from funcnn.sharding import estimate, offline
from tests.attention import CASES, context_plan, halved
from tests.kernels.cudnn import pretended_cudnn

CARDS = {"h100": "9.0", "a100": "8.0"}
MODE = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}

try:
    VERSION = ".".join(metadata.version("nvidia-cudnn-cu13").split(".")[:3])
    metadata.version("jax-cuda13-plugin")
    CDLL("libcuda.so.1")
except (ImportError, OSError):
    pytest.skip("needs XLA's GPU compiler, cuDNN and the driver's library", allow_module_level=True)
# An older JAX needs a card for cuDNN, and cuDNN 9.29 rejects XLA's description of one.
if jax.__version_info__ < (0, 12, 2) or not VERSION.startswith("9.24."):
    pytest.skip("needs JAX 0.12.2 and cuDNN 9.24", allow_module_level=True)


@contextmanager
def cards(name, count=1):
    """Offline devices whose description names the libraries too."""
    target, versions = offline._target, f'dnn_version: "{VERSION}" driver_version: "13.0.0"'

    def described(*card):
        return target(*card).replace("gpu_device_info {", f"gpu_device_info {{ {versions}")

    with mock.patch.object(offline, "_target", described), pretended_cudnn(CARDS[name]):
        yield offline.offline_devices(name, count)


def compiled(run, arrays, placement):
    like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement) for x in arrays]
    found = estimate(jax.jit(run), *like, compiler_options=MODE)
    text = found.compiled.as_text()
    assert "__cudnn$fmha" in text and "SoftmaxBackward" in text and "__cublas" not in text
    return found


def on_one(card, name, length, **changes):
    with cards(card) as devices:
        placement = NamedSharding(context_plan(devices, data=1, context=1).mesh, P())
        return compiled(*halved(name, length, softcap=None, **changes), placement)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", CASES)
def test_every_mask_compiles(name, card):
    on_one(card, name, 4201, size=64)


@pytest.mark.parametrize(
    ("card", "length", "size", "dtype"),
    [("h100", 7, 4, jnp.float16), ("a100", 7, 4, jnp.float16), ("h100", 300, 256, jnp.bfloat16)],
)
def test_the_smallest_and_largest_sizes_compile(card, length, size, dtype):
    on_one(card, "right padding", length, size=size, dtype=dtype)


def test_a_packed_sequence_of_128k_is_split_over_8_cards():
    with cards("h100", 8) as devices:
        plan = context_plan(devices, data=1, context=8)
        run, arrays = halved("packed", 131072, size=1, heads=(32, 8), plan=plan)
        found = compiled(run, arrays, NamedSharding(plan.mesh, P(None, None, "context")))
    assert set(found.collectives) == {"all-to-all"}
    assert found.temporary < 2**30
