"""Attention never raises because cuDNN was chosen, and gives the plain function's values with it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
from tests import attention as masks
from tests.data import normal
from tests.forms import TRANSFORMS, abstract, assert_same_values, collectives, gradient, plain
from tests.kernels.cudnn import pretended_cudnn, simulated_cudnn

attend = masks.attend
causal = partial(attend, is_causal=True)
MESH = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("data", "model"))


def inputs(length=4, keys=None, heads=(4, 2), size=8, dtype=jnp.bfloat16, batch=2):
    shapes = (batch, heads[0], length, size), *[(batch, heads[1], keys or length, size)] * 2
    return [jnp.asarray(normal(*shape, seed=seed), dtype) for seed, shape in enumerate(shapes)]


def for_cuda(function, *args):
    return jax.jit(lambda *args: function(*args)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def assert_plain_values(function, *args):
    with simulated_cudnn():
        actual = jax.jit(lambda *args: function(*args))(*args)
    with fn.reference_kernels():
        assert_same_values(actual, jax.jit(function)(*jax.device_get(args)), 0.03)


@pytest.mark.parametrize(
    ("function", "options", "fused"),
    [
        (gradient(causal), {}, True),
        (gradient(attend), {"keys": 6, "dtype": jnp.float16}, True),
        (gradient(jax.checkpoint(causal)), {}, True),
        (causal, {"length": 127}, True),
        (gradient(causal), {"length": 127}, True),
        (gradient(attend), {"length": 197}, True),
        (gradient(attend), {"keys": 77}, True),
        (attend, {"length": 1, "keys": 6}, False),
        (causal, {"keys": 6}, True),
        (attend, {"dtype": jnp.float32}, False),
        (attend, {"size": 12}, True),
        (attend, {"size": 136}, False),
        (partial(attend, softcap=2.0), {}, False),
        (partial(attend, attn_mask=np.ones((4, 4), np.float32)), {}, False),
        (partial(attend, dropout_p=0.5, rng=jax.random.key(0)), {}, False),
        (partial(attend, scale=0.0), {}, False),
        (lambda q, k, v: attend(q, k[:1], v[:1]), {}, False),
        (lambda q, k, v: attend(q[:, :1], k, v, enable_gqa=False), {}, False),
        (lambda q, k, v: attend(q, k, jnp.tile(v, 2)), {}, True),
    ],
)
def test_cudnn_takes_what_it_can_and_the_portable_form_the_rest(function, options, fused):
    with pretended_cudnn():
        text = for_cuda(function, *inputs(**options))
    assert ("__cudnn$fmha" in text) == fused
    assert ("dot_general" in text) != fused


@pytest.mark.parametrize("name", [name for name in masks.CASES if name not in ("causal", "packed")])
def test_every_mask_reaches_cudnn_and_gives_the_plain_values(name, monkeypatch):
    monkeypatch.setattr("funcnn.kernels.cuda.attention._TILE_SIDES", (8,))
    run, arrays = masks.halved(name, 21, softcap=None)
    with pretended_cudnn():
        assert "dot_general" not in for_cuda(run, *arrays)
    assert_plain_values(run, *arrays)


def test_a_padded_layer_reaches_cudnn():
    layer, x = fn.autocast(fn.MultiheadAttention(8, 1), jnp.bfloat16), normal(4, 2, 8)
    run = partial(layer.apply, key_padding_mask=np.eye(2, 4) > 0, need_weights=False)
    with pretended_cudnn():
        assert "__cudnn$fmha" in for_cuda(run, jax.eval_shape(layer.init, jax.random.key(0)), x, x, x)


@pytest.mark.parametrize(("capability", "fused"), [("9.0", True), ("10.0", False)])
def test_only_hopper_takes_large_heads(capability, fused):
    with pretended_cudnn(capability):
        assert ("__cudnn$fmha" in for_cuda(causal, *inputs(size=256))) == fused


def test_data_context_and_model_axes_give_one_devices_numbers():
    plan, case = masks.context_plan(data=2, context=2, model=2), partial(masks.halved, softcap=None)
    run, arrays = case("all at once", 12, plan=plan)
    split = jax.device_put(arrays, NamedSharding(plan.mesh, P("data", "model", "context")))
    with simulated_cudnn():
        lowered = jax.jit(run).lower(*split)
        actual = lowered.compile()(*split)
    assert "dot_general" not in lowered.as_text()
    assert_same_values(actual, jax.jit(plain(case("all at once", 12)[0]))(*arrays), 0.03)


def test_each_device_chooses_by_its_own_masks():
    padding = masks.padding(np.arange(6) < 4, np.arange(6) > 1)
    run = masks.with_gradients(partial(causal, attn_mask=padding, segment_ids=np.full((2, 6), 3)))
    q, k, v = jax.device_put(inputs(6, heads=(8, 4)), NamedSharding(MESH, P("data", "model")))
    assert_plain_values(run, q, q, k, v)


def test_a_gpu_without_cudnn_takes_the_portable_form(monkeypatch):
    monkeypatch.setattr("funcnn.kernels.cuda.attention.available", lambda: True)
    jax.clear_caches()
    assert "cudnn" not in for_cuda(gradient(causal), *inputs())


def under_checkpoint_and_scan(q, k, v):
    step = jax.checkpoint(lambda q, _: (causal(q, k, v), None))
    return gradient(lambda q: jax.lax.scan(step, q, length=2)[0])(q)


def in_shard_map(q, k, v):
    return gradient(jax.shard_map(causal, mesh=MESH, in_specs=P("data"), out_specs=P("data")))(q, k, v)


def corner(*arrays):
    return causal(*arrays)[0, 0, -1, :2].astype("float32")


CASES = {
    "grad": TRANSFORMS["grad"](causal),
    "jvp": TRANSFORMS["jvp"](causal),
    "jacrev": jax.jacrev(corner, (0, 1, 2)),
    "hessian": lambda q, k, v: jax.hessian(lambda x: corner(q * x, k, v).sum())(jnp.ones(8, q.dtype)),
    "vmap over the query": lambda q, k, v: jax.vmap(gradient(causal), (0, None, None))(q[None], k, v),
    "vmap over a later axis": lambda q, k, v: jax.vmap(causal, (None, 2, None))(q, k[:, :, None], v),
    "checkpoint and scan": under_checkpoint_and_scan,
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", CASES)
def test_a_transform_lowers_and_gives_the_plain_values(name):
    with pretended_cudnn():
        for_cuda(CASES[name], *inputs())
    assert_plain_values(CASES[name], *inputs())


@pytest.mark.parametrize(
    ("query", "key"),
    [
        (P("data", "model"), P("data")),
        (P("data", None, "model"), P("data", None, "model")),
        (P(None, "data", None, "model"), P()),
        (P(), P("data")),
    ],
    ids=["heads that the axis does not divide", "sequence", "features", "only the keys"],
)
def test_any_placement_gives_the_plain_values(query, key):
    placements = [NamedSharding(MESH, spec) for spec in (query, key, key)]
    assert_plain_values(TRANSFORMS["grad"](causal), *jax.device_put(inputs(heads=(8, 2)), placements))


def test_projections_split_within_a_head_give_the_plain_values():
    def layer(*arrays):
        flat = (jax.lax.collapse(x.swapaxes(1, 2), 2) for x in arrays)
        split = (
            jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P("data", None, "model"))) for x in flat
        )
        return causal(*(x.reshape(2, 4, -1, 8).swapaxes(1, 2) for x in split))

    assert_plain_values(TRANSFORMS["grad"](layer), *inputs(heads=(8, 2)))


def test_split_batches_and_heads_stay_on_their_devices():
    q, kv = (abstract(2, heads, 4, 8, dtype="bfloat16", spec=("data", "model")) for heads in (4, 2))
    with simulated_cudnn():
        assert collectives(gradient(causal), q, kv, kv) == set()


@pytest.mark.parametrize("batch", ["2", "b"])
def test_an_export_takes_the_portable_form(batch):
    shapes = jax.export.symbolic_args_specs(inputs(), f"{batch}, ...")
    with pretended_cudnn():
        exported = jax.export.export(jax.jit(gradient(causal)), platforms=["cuda"])(*shapes)
    assert "dot_general" in exported.mlir_module()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 4201])
@pytest.mark.parametrize("name", masks.CASES)
def test_cudnn_runs_and_agrees_with_the_plain_form(name, length):
    run, arrays = masks.halved(name, length, size=64, softcap=None)
    step = jax.jit(run)
    assert "__cudnn$fmha" in step.lower(*arrays).compile().as_text()
    actual = step(*arrays)
    with fn.reference_kernels():
        assert_same_values(actual, step(*arrays), 0.05)
