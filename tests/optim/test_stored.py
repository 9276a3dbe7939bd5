"""Muon and Adafactor give the plain model's step on stacked, fused, padded and sharded leaves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

import funcnn as fn
from funcnn import optim
from funcnn.sharding import Plan, collectives, mesh, parallelize
from tests.sharding.nets import KEY, assert_trees_close, drawn

OPTIMIZERS = {
    "muon": optim.muon(0.1, rest=optim.adamw(0.1)),
    "adafactor": optim.adafactor(0.1, weight_decay=0.1),
}
STYLES = {"*.qkv": ("column", (8, 4, 4)), "*.out": "row", "tokens": "vocab"}


def block():
    return fn.ModuleDict({"qkv": fn.Linear(8, 16), "out": fn.Linear(16, 8, bias=False)})


def net(stacked, depth=3):
    layers = fn.Scan(block(), depth) if stacked else fn.Sequential(*(block() for _ in range(depth)))
    return fn.ModuleDict({"tokens": fn.Embedding(10, 8), "layers": layers})


def two_steps(opt, params):
    """The gradients follow from the weights, and so are zero in the padding."""

    def step(_, carry):
        updates, state = opt.update(jax.tree.map(lambda p: p * p * p, carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.jit(lambda params: jax.lax.fori_loop(0, 2, step, (params, opt.init(params)))[0])(params)


def by_hand(opt, model, plan=None, params=None):
    return weights(model, two_steps(optim.for_model(opt, model, plan), params or drawn(model, plan)[0]))


def weights(model, params):
    return dict(fn.checkpoint.state_dict(model, jax.device_get(params)))


@functools.cache
def plain(name):
    return by_hand(OPTIMIZERS[name], net(stacked=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("stacked", "sizes", "fsdp"),
    [(True, None, None), (True, {"data": 2, "model": 4}, "data"), (False, {"data": 4, "model": 2}, None)],
)
def test_every_form_takes_the_plain_models_step(name, stacked, sizes, fsdp):
    model, plan = net(stacked), sizes and Plan(mesh(**sizes), fsdp=fsdp)
    model = parallelize(model, plan.mesh, STYLES) if plan else model
    assert_trees_close(by_hand(OPTIMIZERS[name], model, plan), plain(name))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_explicit_axes_need_no_plan(name):
    model = net(stacked=True)
    with jax.set_mesh(
        grid := jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])
    ):
        found = by_hand(OPTIMIZERS[name], model, params=drawn(model, Plan(grid, fsdp="data"))[0])
    assert_trees_close(found, plain(name))


def layers(stacked, depth=2):
    def one():
        return fn.Sequential(fn.Linear(8, 16), fn.Linear(16, 8, bias=False))

    return fn.Scan(one(), depth) if stacked else fn.Sequential(*(one() for _ in range(depth)))


X = np.linspace(-1, 1, 64, dtype="f").reshape(8, 8) ** 3


def loss(model, x):
    return (model(x) ** 2).sum()


def trained(form, opt, x=X, **options):
    return fn.train_step(form, loss, opt)(fn.TrainState.create(drawn(form)[0], opt, **options), x)[0]


def by_rank(params):
    return jax.tree.map(lambda leaf: str(leaf.ndim == 2), params)


@pytest.mark.parametrize(
    "opt",
    [
        pytest.param(OPTIMIZERS["adafactor"], id="adafactor"),
        pytest.param(optax.MultiSteps(OPTIMIZERS["muon"], 1), id="muon"),
        pytest.param(optax.chain(OPTIMIZERS["muon"], optax.clip_by_block_rms(0.01)), id="a norm after it"),
        pytest.param(
            optax.partition({"True": optim.sgd(1.0), "False": optim.sgd(0.1)}, by_rank), id="labels"
        ),
    ],
)
def test_a_step_of_a_scan_is_the_plain_models_or_asks_for_the_model(opt):
    scan, unrolled = layers(True), layers(False)
    found = weights(scan, trained(scan, opt, model=scan).params)
    assert_trees_close(found, weights(unrolled, trained(unrolled, opt).params))
    with pytest.raises(ValueError, match=r"depends on the shape or the norm .* model=model"):
        trained(scan, opt)


def test_muon_alone_needs_no_model_to_start():
    layer = functools.partial(fn.Linear, 8, 8, bias=False)
    forms = fn.Scan(layer(), 2), fn.Sequential(layer(), layer())
    assert_trees_close(*(weights(form, trained(form, optim.muon(0.1)).params) for form in forms))


def lowered(model, opt, plan=None):
    params = jax.eval_shape(model.init, KEY)
    run = fn.TrainState.create(plan.shard(params, model) if plan else params, opt, model=model)
    return fn.train_step(model, loss, opt).lower(run, plan.shard_batch(X) if plan else X)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_program_does_not_grow_with_a_scans_depth(name):
    shallow, deep = (lowered(layers(True, depth), OPTIMIZERS[name]).as_text() for depth in (3, 33))
    assert deep.count("\n") < 1.05 * shallow.count("\n")


@pytest.mark.parametrize("stacked", [True, False])
def test_under_fsdp_muon_exchanges_each_shape_of_matrix_once_each_way(stacked):
    plan = Plan(mesh(data=2, devices=jax.devices()[:2]), fsdp="data")
    with_muon, without = (
        collectives(lowered(layers(stacked), opt, plan).compile())
        for opt in (OPTIMIZERS["muon"], optim.adamw())
    )
    assert with_muon.pop("all-to-all").count == 4
    assert with_muon == without


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_expert_takes_its_own_step(name):
    model, plan = fn.Scan(fn.MixtureOfExperts(8, 6, 4, 2), 3), Plan(mesh(data=2, expert=2), fsdp="data")
    separate = weights(model, drawn(model)[0])
    expected = two_steps(optim.for_model(OPTIMIZERS[name], None), separate)
    assert_trees_close(by_hand(OPTIMIZERS[name], model, plan), expected)


def test_low_memory_weights_take_the_step_of_their_rounded_gradients():
    opt, x = optim.muon(0.1, rest=optim.adafactor(0.1), exclude="1.*"), np.tile(X, (2, 2))
    scan = fn.Scan(fn.Sequential(fn.Linear(16, 16), fn.Linear(16, 16)), 2)
    model = fn.fp8.convert_to_float8_training(scan, weight_dtype=jnp.float16)
    told, run = optim.for_model(opt, model), trained(model, opt, x, model=model)
    assert isinstance(run.params["0"]["weight"], fn.fp8.ScalingTensor)

    @jax.jit
    def expected(params):
        apply = functools.partial(model.apply_with_state, train=True, method=loss)
        _, grads = fn.fp8.value_and_grad(lambda params: apply(params, run.state, x)[0])(params)
        return optax.apply_updates(
            fn.fp8.dequantize(params), told.update(grads, told.init(params), params)[0]
        )

    assert_trees_close(fn.fp8.dequantize(run.params), expected(drawn(model)[0]), 1e-3)


def test_a_run_resumes_bit_for_bit(tmp_path):
    model, plan = layers(stacked=True), Plan(mesh(data=2), fsdp="data")
    opt = {"0.*": optim.muon(0.1, rest=optim.nadam(0.1)), "1.*": optim.adafactor(0.1)}
    step, run = fn.train_step(model, loss, opt), fn.TrainState.create(drawn(model, plan)[0], opt, model=model)
    run, _ = step(run, X)
    with fn.checkpoint.Manager(tmp_path) as manager:
        manager.save(1, run)
    restored = manager.restore(like=fn.TrainState.create(drawn(model, plan)[0], opt, model=model))
    jax.tree.map(np.testing.assert_array_equal, step(restored, X), step(run, X))


@pytest.mark.parametrize("order", [1, -1], ids=["to tensor parallel", "from it"])
def test_adafactors_factors_resume_with_or_without_tensor_parallelism(order, tmp_path):
    def state(model, plan):
        opt, params = optim.for_model(optim.adafactor(), model), drawn(model, plan)[0]
        return jax.jit(lambda params: opt.update(params, opt.init(params), params)[1])(params)

    plan = Plan(mesh(model=2))
    model = parallelize(net(stacked=True), plan.mesh, STYLES)
    (before, saved), (after, expected) = [(None, state(net(True), None)), (model, state(model, plan))][
        ::order
    ]
    with fn.checkpoint.Manager(tmp_path, model=before) as manager:
        manager.save(0, saved)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), expected)
    assert_trees_close(fn.checkpoint.Manager(tmp_path, model=after).restore(like), expected)


@pytest.mark.parametrize("with_model", [False, True])
def test_a_plans_rules_place_moments_that_are_smaller_than_their_weight(with_model):
    model, plan = net(False, 1), Plan(mesh(model=2), rules={"*.qkv.weight": PartitionSpec("model", None)})
    params = jax.eval_shape(model.init, KEY)
    moments = {}
    for opt in optim.adafactor(), optim.nadam():
        moments |= plan.shard(jax.eval_shape(opt.init, params), model if with_model else None).moments
    found = [moments[name]["layers"]["0"]["qkv"]["weight"] for name in ("row_var", "col_var", "mu_product")]
    assert [x.sharding.shard_shape(x.shape) for x in found] == [(8, 1), (1, 8), ()]


def test_adafactors_factors_are_split_like_their_weight():
    plan = Plan(mesh(data=2, model=4), fsdp="data")
    model = parallelize(net(stacked=True), plan.mesh, STYLES)
    params = plan.shard(jax.eval_shape(model.init, KEY), model)
    moments = fn.TrainState.create(params, optim.adafactor(), model=model).opt_state.moments
    rows, columns = (moments[name]["layers"]["qkv"]["weight"] for name in ("row_var", "col_var"))
    assert (rows.shape, rows.sharding.shard_shape(rows.shape)) == ((3, 4, 4, 1), (3, 4, 1, 1))
    assert (columns.shape, columns.sharding.shard_shape(columns.shape)) == ((3, 1, 1, 8), (3, 1, 1, 4))


@pytest.mark.parametrize("opt", [*OPTIMIZERS.values(), optim.muon()])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers(stacked=True),
        lambda: fn.Scan(fn.LayerNorm(4), 2),
        lambda: parallelize(net(False, 0), mesh(model=8), {"tokens": "vocab"}),
    ],
)
def test_an_update_by_hand_refuses_what_may_not_be_a_plain_weight(opt, make):
    params = drawn(make())[0]
    with pytest.raises(ValueError, match=r"fn\.optim\.for_model\(opt, model\)"):
        jax.eval_shape(lambda params: opt.update(params, opt.init(params), params), params)


def test_the_parameters_of_another_model_are_refused():
    opt = optim.for_model(optim.adafactor(), layers(stacked=True))
    with pytest.raises(ValueError, match="has no such parameter"):
        opt.init(drawn(layers(stacked=False))[0])
    with pytest.raises(ValueError, match=r"stores shape \(2, 16\), got \(3, 16\)"):
        opt.init(drawn(layers(True, 3))[0])
