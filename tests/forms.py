"""Checks that a tuned form of a function can stand in for the plain one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import funcnn as fn

COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}


def plain(function):
    """`function` with every faster form turned off."""

    def run(*args):
        with fn.reference_kernels():
            return function(*args)

    return run


def _scalar(function):
    return lambda *args: sum(
        jnp.sin(leaf.astype("float32")).sum() for leaf in jax.tree.leaves(function(*args))
    )


def gradient(function):
    """The gradient, for every argument, of a nonlinear function of the outputs."""
    return lambda *args: jax.grad(lambda args: _scalar(function)(*args))(args)


def _batched(function):
    return lambda *args: jax.vmap(gradient(function))(*jax.tree.map(lambda x: jnp.stack([x, x / 2]), args))


TRANSFORMS = {
    "grad": lambda function: lambda *args: (function(*args), gradient(function)(*args)),
    "jvp": lambda function: lambda *args: jax.jvp(function, args, jax.tree.map(jnp.cos, args)),
    "jvp of grad": lambda function: TRANSFORMS["jvp"](gradient(function)),
    "grad of grad": lambda function: gradient(gradient(function)),
    "vmap of grad": _batched,
}


def assert_same(transform, tuned, plain, *args, tol=1e-4):
    """Asserts that two functions of floating-point arrays agree under one of `TRANSFORMS`."""

    def both(*args):
        return [TRANSFORMS[transform](function)(*args) for function in (tuned, plain)]

    assert_same_values(*jax.jit(both, compiler_options=COMPILE_QUICKLY)(*args), tol)


def assert_same_values(actual, expected, tol=1e-4):
    """Asserts that two trees agree to within `tol` of each leaf's largest value, or of 1."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        np.testing.assert_allclose(ours, theirs, atol=tol * np.abs(theirs).max(initial=1), equal_nan=False)


def assert_exports(function, shape, x, *others):
    """Asserts that `function` gives the same results if it is exported for an `x` of this symbolic shape."""
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    exported = jax.export.export(jax.jit(function))(like, *others)
    assert_same_values(exported.call(x, *others), jax.jit(function)(x, *others))


def abstract(*shape, dtype=jnp.float32, spec=None):
    """An array's description, split as `spec` says over a mesh of `data=2, model=2`."""
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    sharding = None if spec is None else NamedSharding(mesh, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def scratch_bytes(function, *args):
    """The memory that the compiled function needs beside its arguments and results."""
    return jax.jit(function).lower(*args).compile(COMPILE_QUICKLY).memory_analysis().temp_size_in_bytes


def collectives(function, *args):
    """The kinds of collective in the compiled function."""
    text = jax.jit(function).lower(*args).compile(COMPILE_QUICKLY).as_text()
    return set(re.findall(r" (all-\w+|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", text))
