"""Explicit mesh axes, which `jax.make_mesh` makes, at the edge of the library.

On them an array's placement is part of its type, and most operations need to be told that of their result. So a
model computes on the same mesh with Auto axes. Changing the type moves no data.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from funcnn.core.placement import is_staging, mesh_of

P = ParamSpec("P")
T = TypeVar("T")


def auto(mesh: Any) -> Any:
    """A mesh, or an abstract one, with Auto axes in place of Explicit ones."""
    if AxisType.Explicit not in mesh.axis_types:
        return mesh
    return mesh.update(
        axis_types=tuple(AxisType.Auto if t == AxisType.Explicit else t for t in mesh.axis_types)
    )


def explicit_mesh(tree: Any) -> Any:
    """The abstract mesh with Explicit axes that the context has, or else an array of `tree`. Usually None."""
    if (mesh := jax.sharding.get_abstract_mesh()).explicit_axes:
        return mesh
    meshes = (mesh_of(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def in_context(sharding: NamedSharding) -> NamedSharding:
    """`sharding`, with the axis types of `jax.set_mesh` if that has set the same mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or mesh.manual_axes or mesh.shape_tuple != sharding.mesh.shape_tuple:
        return sharding
    return sharding.update(mesh=sharding.mesh.update(axis_types=mesh.axis_types))


def auto_context(mesh: Any) -> AbstractContextManager[Any]:
    """The context in which to compute with Auto axes, given what `explicit_mesh` found."""
    # `vmap` learns only from the context that its axis is now Auto. Outside `jit`, a context needs devices too.
    if mesh is None or (jax.sharding.get_abstract_mesh().empty and not is_staging()):
        return nullcontext()
    return jax.sharding.use_abstract_mesh(auto(mesh))


def retyped(array: Any, mesh: Any, spec: PartitionSpec | None = None) -> Any:
    """`array` with the axis types of `mesh`. Without a `spec`, a real one stays put and a traced one is replicated."""
    if not isinstance(array, jax.Array) or mesh.empty or mesh_of(array) == mesh:
        return array
    if not isinstance(array, jax.core.Tracer) and not is_staging():
        at = array.sharding
        if not isinstance(at, NamedSharding) or at.mesh.shape_tuple != mesh.shape_tuple:
            return array
        at = at if spec is None or not mesh.explicit_axes else at.update(spec=spec)
        return jax.device_put(array, at.update(mesh=at.mesh.update(axis_types=mesh.axis_types)))
    return _resharded(array, mesh, spec)


def _resharded(array: Any, mesh: Any, spec: PartitionSpec | None) -> Any:
    entries = [
        tuple(axis for axis in jax.tree.leaves(entry) if axis in mesh.explicit_axes) or None
        for entry in spec or ()
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(array, PartitionSpec(*entries))


def to_auto(tree: T, mesh: Any) -> T:
    """`tree`, with Auto axes for each array that has Explicit ones. `mesh` is what `explicit_mesh` found."""

    def one(x: Any) -> Any:
        is_unplaced = mesh is not None and isinstance(x, jax.core.Tracer) and mesh_of(x).empty
        if is_unplaced and jnp.issubdtype(x.dtype, jnp.inexact):
            # It joins the mesh as it would in any of JAX's operations, so that its gradient has Explicit axes.
            x = x * retyped(jnp.ones_like(x, shape=()), mesh)
        return retyped(x, auto(mesh_of(x))) if isinstance(x, jax.Array) else x

    return jax.tree.map(one, tree)


def typed_like(tree: T, like: Any) -> T:
    """`tree`, with the axis types and the Explicit placement of each array of `like`."""
    return jax.tree.map(
        lambda new, old: retyped(new, mesh_of(old), jax.typeof(old).sharding.spec), tree, like
    )


def typed_as(tree: T, places: Any) -> T:
    """`tree`, which is on `places`. Under `jit` that has yet to be said in the types of its arrays."""

    def one(array: Any, at: Any) -> Any:
        is_typed = isinstance(at, NamedSharding) and at.mesh.explicit_axes
        return _resharded(array, at.mesh.abstract_mesh, at.spec) if is_typed and is_staging() else array

    return jax.tree.map(one, tree, places)


def on_auto_axes(function: Callable[P, T], *, like_input: bool = False) -> Callable[P, T]:
    """Lets `function` take Explicit axes, and gives its results the same.

    Real results stay put and traced ones are replicated. With `like_input`, each is split as the first array
    among the arguments is, in the dimensions that have kept their size.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = (args, list(kwargs.values()))
        if (mesh := explicit_mesh(given)) is None:
            return function(*args, **kwargs)
        first = next((x for x in jax.tree.leaves(given) if isinstance(x, jax.Array)), 0.0)
        args, kwargs = to_auto((args, kwargs), mesh)
        with auto_context(mesh):
            result = function(*args, **kwargs)
        return jax.tree.map(lambda y: retyped(y, mesh, _spec_like(y, first) if like_input else None), result)

    return wrapped


def _spec_like(result: Any, like: Any) -> PartitionSpec:
    given = jax.typeof(like)
    dims = zip(getattr(result, "shape", ()), given.shape, given.sharding.spec, strict=False)
    return PartitionSpec(*(entry if new == old else None for new, old, entry in dims))
