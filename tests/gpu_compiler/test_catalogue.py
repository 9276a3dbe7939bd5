"""Every layer's gradient compiles. The layers of a family share a program, because each program has a fixed cost."""

import importlib
import pkgutil

import jax
import jax.numpy as jnp
import pytest

from funcnn.sharding import Plan, estimate, mesh, offline_devices
from tests import catalogue
from tests.catalogue.test_catalogue import Call, cast
from tests.gpu_compiler.cards import QUICKLY, abstract

FAMILIES = [
    module.name for module in pkgutil.iter_modules(catalogue.__path__) if module.name.startswith("rows_")
]


@pytest.mark.parametrize(("card", "dtype"), [("h100", jnp.bfloat16), ("a100", jnp.float32)])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_compile(family, card, dtype):
    module = importlib.import_module(f"{catalogue.__name__}.{family}")
    parallel = hasattr(module, "rows_on")
    plan = Plan(mesh(devices=offline_devices(card, 2), model=2 if parallel else 1))
    calls = [
        Call(row.layer, row.inputs, row.train)
        for row in (module.rows_on(plan.mesh) if parallel else module.ROWS)
    ]
    inputs = plan.shard(abstract([(cast(call.point, dtype), call.others) for call in calls]))

    def gradients(inputs):
        return [call.gradient(*arrays) for call, arrays in zip(calls, inputs, strict=True)]

    assert estimate(jax.jit(gradients), inputs, compiler_options=QUICKLY).device == f"offline {card.upper()}"
