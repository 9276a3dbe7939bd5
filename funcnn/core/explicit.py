"""Explicit mesh axes, which `jax.make_mesh` makes, at the edge of the library.

On them an array's placement is part of its type, and most operations need to be told that of their result. So a
model computes on the same mesh with Auto axes. Changing the type moves no data.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import jax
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


def auto_context() -> AbstractContextManager[Any]:
    """The context's mesh, with Auto axes."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(auto(mesh)) if mesh.explicit_axes else nullcontext()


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


def to_auto(tree: T) -> T:
    """`tree`, with Auto axes for each array that has Explicit ones."""
    return jax.tree.map(lambda x: retyped(x, auto(mesh_of(x))) if isinstance(x, jax.Array) else x, tree)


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


def on_auto_axes(function: Callable[P, T]) -> Callable[P, T]:
    """Lets `function` take Explicit axes, and gives its results the same. Traced results are replicated."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if (mesh := explicit_mesh((args, kwargs))) is None:
            return function(*args, **kwargs)
        args, kwargs = to_auto((args, kwargs))
        with auto_context():
            result = function(*args, **kwargs)
        return jax.tree.map(lambda leaf: retyped(leaf, mesh), result)

    return wrapped
