import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import funcnn as fn
from funcnn.sharding import ColumnParallelLinear, Plan, VocabParallelEmbedding, mesh, parallelize
from tests.data import normal
from tests.sharding.nets import BLOCK_STYLES, KEY, Block, assert_trees_close, drawn


def specs(tree):
    paths = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf.sharding.spec for path, leaf in paths
    }


def grid():
    return mesh(data=2, model=4)


def net():
    layers = {
        "fc": ColumnParallelLinear(8, 16, mesh=grid()),
        "norm": fn.BatchNorm1d(16),
        "out": fn.Linear(16, 3),
    }
    return fn.Sequential(layers)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"fc.weight": P("model"), "out.weight": P()}),
        ({"rules": {"fc.weight": P(None, "model")}}, {"fc.weight": P(None, "model"), "fc.bias": P("model")}),
        (
            {"rules": {"out.weight": P(), "*.weight": P("data")}},
            {"out.weight": P(), "norm.weight": P("data")},
        ),
        ({"rules": {"*.running_var": P("model")}}, {"norm.running_var": P("model")}),
        (
            {"fsdp": "data"},
            {
                "fc.weight": P("model", "data"),
                "out.weight": P(None, "data"),
                "out.bias": P(),
                "norm.running_var": P(),
            },
        ),
        (
            {"fsdp": ("data", "model")},
            {"fc.weight": P("model", "data"), "out.weight": P(None, ("data", "model"))},
        ),
    ],
)
def test_a_leaf_follows_its_first_rule_else_its_param_and_then_fsdp(options, expected):
    plan = Plan(grid(), **options)
    found = specs(drawn(net(), plan)[0]) | specs(net().init_state(sharding=plan))
    assert {name: found[name] for name in expected} == expected


def test_a_rule_describes_one_layer_in_pytorchs_layout():
    model = fn.Sequential(fn.Scan(ColumnParallelLinear(8, 16, mesh=grid(), parts=2), 8))
    plan = Plan(grid(), {"*.weight": P("data", "model")})
    assert specs(drawn(model, plan)[0])["0.weight"] == P(None, None, "data", "model")


def test_fsdp_never_splits_the_layers_of_a_scan():
    params = drawn(fn.Scan(fn.Linear(4, 2), 8), Plan(grid(), fsdp="data"))[0]
    assert specs(params) == {"weight": P(None, "data"), "bias": P(None, "data")}


def test_fsdp_warns_when_a_large_leaf_stays_whole():
    with pytest.warns(UserWarning, match=r"weight: FSDP cannot split shape \(1025, 1025\)"):
        drawn(fn.Linear(1025, 1025), Plan(grid(), fsdp="data"))


@pytest.mark.parametrize(
    "build",
    [
        lambda grid: fn.Linear(64, 384, bias=False),
        lambda grid: fn.Scan(fn.Linear(64, 384, bias=False), 2),
        lambda grid: ColumnParallelLinear(64, 384, bias=False, mesh=grid, parts=3),
        lambda grid: ColumnParallelLinear(
            64, 384, bias=False, mesh=grid, parts=(256, 64, 64), transposed=True
        ),
        lambda grid: VocabParallelEmbedding(1001, 64, mesh=grid),
    ],
    ids=["plain", "scanned", "fused", "unequal parts", "padded"],
)
def test_init_gives_the_unsharded_values_and_no_device_holds_a_whole_leaf(build):
    model, plan = build(mesh(model=8)), Plan(mesh(model=8), fsdp="model")

    def compiled_init(sharding):
        # The suite's unoptimised machine code fuses multiply-adds in some kernels only, which moves last bits.
        lowered = jax.jit(lambda key: model.init(key, sharding=sharding)).lower(KEY)
        return lowered.compile({"xla_backend_optimization_level": 2})

    whole, compiled = compiled_init(SingleDeviceSharding(jax.devices()[0]))(KEY), compiled_init(plan)
    assert_trees_close(compiled(KEY), whole, 0)
    program = compiled.as_text()
    body = program[program.index("\n") :]
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"[fu]32\[([\d,]+)\]", body)]
    assert max(sizes) <= whole["weight"].size / 2


def test_shard_places_any_tree_by_the_rules():
    params = {"fc": {"weight": normal(8, 6)}, "scale": normal(6)}
    tree = {"params": params, "opt": optax.adam(0.1).init(params), "rng": KEY, "name": "run", "none": None}
    placed = Plan(grid(), {"fc.weight": P("model")}, fsdp="data").shard(tree)
    assert (placed.pop("name"), placed.pop("none")) == ("run", None)
    found = specs(placed)
    assert found["params.fc.weight"] == found["opt.0.mu.fc.weight"] == P("model", "data")
    assert (found["params.scale"], found["opt.0.count"], found["rng"]) == (P("data"), P(), P())
    assert_trees_close(placed["params"], params, 0)


def test_shard_keeps_what_a_param_asked_for():
    assert specs(Plan(grid(), fsdp="data").shard(drawn(net())[0]))["fc.weight"] == P("model", "data")


def test_shard_with_the_model_places_an_abstract_run_as_init_would():
    model = parallelize(fn.Scan(Block(), 2), grid(), BLOCK_STYLES)
    plan, opt = Plan(grid(), fsdp="data"), fn.optim.adamw()
    run = fn.TrainState.create(drawn(model, plan)[0], opt, rng=KEY)
    abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), run)
    assert specs(plan.shard(abstract, model)) == specs(run)


@pytest.mark.parametrize(
    ("sizes", "options", "spec"),
    [
        ({"data": 2, "model": 4}, {}, P("data")),
        ({"model": 4}, {}, P()),
        ({"dp": 2, "fsdp": 4}, {"batch_axis": ("dp", "fsdp")}, P(("dp", "fsdp"))),
        ({"data": 8}, {"batch_axis": None}, P()),
    ],
)
def test_shard_batch_splits_rows_and_replicates_scalars(sizes, options, spec):
    plan, batch = Plan(mesh(**sizes), **options), {"x": normal(8, 3), "y": jnp.arange(8), "scale": 0.5}
    placed = plan.shard_batch(batch)
    assert specs(placed) == {"x": spec, "y": spec, "scale": P()}
    assert_trees_close(placed, batch, 0)
    assert plan.local_rows(8).tolist() == list(range(8))


def init_under(**options):
    return net().init(KEY, sharding=Plan(grid(), **options))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: init_under(rules={"out.weight": P("model")}),
            r"out.weight: dimension 0 of shape \(3, 16\).*multiple of 4",
        ),
        (
            lambda: init_under(rules={"out.weight": P("tp")}),
            r"out.weight: unknown mesh axis 'tp'. Use one of",
        ),
        (
            lambda: init_under(rules={"out.wieght": P()}),
            "'out.wieght' matches no leaf.*Did you mean 'out.weight'",
        ),
        (lambda: init_under(rules={"fc.*": P(None, "model")}), "fc.bias: .* more entries"),
        (lambda: init_under(rules={"fc.weight": P("data", "data")}), "fc.weight: .* uses a mesh axis twice"),
        (lambda: init_under(fsdp="dp"), "fsdp: unknown mesh axis 'dp'"),
        (lambda: init_under(batch_axis="dp"), "batch_axis: unknown mesh axis 'dp'"),
        (lambda: net().init(KEY, sharding=Plan(mesh(data=8))), "fc.weight: unknown mesh axis 'model'"),
        (lambda: Plan(grid(), {"v": P()}).shard({"w": normal(2)}), "'v' matches no leaf"),
        (lambda: Plan(grid(), {"w": P("model")}).shard({"w": normal(2)}), "w: dimension 0"),
        (lambda: Plan(mesh(dp=2)).shard_batch(normal(2)), "batch_axis.*unknown mesh axis 'data'"),
    ],
)
def test_a_plan_that_does_not_fit_names_the_leaf_and_the_fix(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Plan({"data": 2}), "expected a jax.sharding.Mesh"),
        (lambda: Plan(grid(), {"*.weight": "column"}), "rules map globs to PartitionSpecs"),
        (lambda: Plan(grid()).shard_batch({"text": "a"}), r"batch\['text'\]: expected numbers"),
    ],
)
def test_arguments_of_the_wrong_type_raise(action, message):
    with pytest.raises(TypeError, match=message):
        action()


def explicit():
    return jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)


def test_an_explicit_mesh_is_replaced_by_its_auto_twin():
    assert Plan(explicit()).mesh == grid()
    assert ColumnParallelLinear(8, 8, mesh=explicit()) == ColumnParallelLinear(8, 8, mesh=grid())
    assert parallelize(Block(), explicit(), BLOCK_STYLES) == parallelize(Block(), grid(), BLOCK_STYLES)
