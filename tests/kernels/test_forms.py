"""Every registered form against its plain function, under every transform."""

import importlib
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from funcnn.ops.dispatch import KERNELS, Kernel
from tests.forms import TRANSFORMS, assert_same_values, gradient, plain

FILES = sorted(Path(__file__).parent.glob("rows_*.py"))
ROWS = [row for file in FILES for row in importlib.import_module(f"tests.kernels.{file.stem}").ROWS]
MESH = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
both = TRANSFORMS["grad"]


def remat(function):
    policies = None, jax.checkpoint_policies.dots_saveable
    return lambda *args: [gradient(jax.checkpoint(function, policy=policy))(*args) for policy in policies]


def vmap_of_first(function):
    return both(lambda x, *rest: jax.vmap(lambda x: function(x, *rest))(jnp.stack([x, x / 2])))


def sharded(function):
    split = NamedSharding(MESH, P("data"))
    return both(lambda x, *rest: function(jax.lax.with_sharding_constraint(x, split), *rest))


def shard_map(function):
    def each(x, *rest):
        return jax.tree.map(lambda y: y[None], function(x[0], *rest))

    def mapped(x, *rest):
        specs = {"in_specs": (P("data"), *[P()] * len(rest)), "out_specs": P("data")}
        return jax.shard_map(each, mesh=MESH, **specs)(jnp.stack([x, x / 2]), *rest)

    return both(mapped)


EVERY = TRANSFORMS | {
    "jit": lambda function: function,
    "grad of the first": lambda function: lambda x, *rest: gradient(lambda x: function(x, *rest))(x),
    "grad of vmap": vmap_of_first,
    "remat": remat,
    "sharded": sharded,
    "shard_map": shard_map,
}
CASES = [
    pytest.param(row, name, id=f"{row.name}-{name}", marks=[pytest.mark.optimized] * (name == "grad"))
    for row in ROWS
    for name in (EVERY if row.every_transform else ["grad"])
]


def arguments(row):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), row.dtype) for shape in row.shapes]


def lowered(function, row, platform):
    return jax.jit(function).trace(*arguments(row)).lower(lowering_platforms=(platform,)).as_text()


def forms_of(row):
    """The forms that take the row's calls."""
    found, chosen = set(), Kernel.chosen

    def record(*args, **settings):
        forms = chosen(*args, **settings)
        found.update(forms)
        return forms

    # A context that is new to JAX keeps it from reusing the trace of an inner `jit`.
    with row.context(), mock.patch.object(Kernel, "chosen", record), FRESH(object()):
        jax.eval_shape(both(row.function), *arguments(row))
    return found


FRESH = jax.make_user_context(None)


@pytest.mark.parametrize(("row", "transform"), CASES)
def test_a_form_equals_the_plain_function(row, transform):
    ours, theirs = EVERY[transform](row.function), plain(EVERY[transform](row.function))
    with row.context():
        if row.platform == "cpu":
            assert_same_values(*jax.jit(lambda *args: (ours(*args), theirs(*args)))(*arguments(row)), row.tol)
        else:
            assert lowered(ours, row, row.platform)
            assert jax.eval_shape(ours, *arguments(row)) == jax.eval_shape(theirs, *arguments(row))


def test_every_form_has_a_row_for_every_transform():
    reached = {
        form for row in ROWS if row.every_transform for form in forms_of(row) if form.platform == row.platform
    }
    # An essential form has no plain function to equal. It is tested against a run on one device.
    missing = [
        (k.__name__, form.platform)
        for k in KERNELS
        for form in k.forms
        if form not in reached and not form.essential
    ]
    assert not missing


@pytest.mark.parametrize("row", [row for row in ROWS if row.every_transform], ids=lambda row: row.name)
def test_a_platform_without_a_form_gets_the_plain_operations(row):
    def operations(function, platform):
        names = Counter(re.findall(r"stablehlo\.(\w+)", lowered(function, row, platform)))
        # What only another platform's form saves is zeros that nothing reads.
        return {name: n for name, n in names.items() if name not in ("constant", "broadcast_in_dim")}

    with row.context():
        for platform in {"cuda", "tpu"} - {form.platform for form in forms_of(row)}:
            assert operations(both(row.function), platform) == operations(plain(both(row.function)), platform)
