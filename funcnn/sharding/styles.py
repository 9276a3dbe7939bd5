"""`parallelize`: tensor parallelism as a rewrite of a model's `Param`s."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

from jax.sharding import Mesh

from funcnn.core import Module, Param, Wrapper
from funcnn.core.leaves import Parametrized
from funcnn.core.node import own_leaves
from funcnn.core.paths import tree_name
from funcnn.core.rewrite import swap_leaves
from funcnn.core.selection import select
from funcnn.layers import Embedding, Linear, MultiheadAttention
from funcnn.layers.layouts import VOCABULARY_MULTIPLE, AxisLayout, Fused, Padded
from funcnn.sharding.meshes import auto_twin, axis_size, checked_spec, named

M = TypeVar("M", bound=Module)
Parts = int | Sequence[int]
Style = str | tuple[str, Parts]

_LAYERS: dict[str, tuple[type[Module], ...]] = {
    "column": (Linear,),
    "row": (Linear,),
    "vocab": (Embedding, Linear),
    "heads": (MultiheadAttention,),
}


def parallelize(model: M, mesh: Mesh, styles: Mapping[str, Style], *, axis: str = "model") -> M:
    """A tensor-parallel model: the same layers, numbers and state dict, with split parameters.

    | Style | Layer | Each device holds |
    |---|---|---|
    | `"column"` | `Linear` | some output features |
    | `("column", parts)` | `Linear` whose output `forward` splits | some features of every part |
    | `"row"` | `Linear` | some input features |
    | `"vocab"` | `Embedding`, or the `Linear` that makes logits | some tokens of the padded vocabulary |
    | `"heads"` | `MultiheadAttention` | some heads |

    `parts` is a number of equal parts, or their sizes. A layer tied to a split weight follows it.

    Args:
        model: The model, which does not change.
        mesh: The devices.
        styles: A style by glob of a layer's dotted name. A layer takes the first that matches.
        axis: The mesh axis to split over.
    """
    splitter = Splitter.on(mesh, axis, "parallelize")
    chosen: dict[int, tuple[str, Module, Style]] = {}
    for glob, style in styles.items():
        for path, layer in select(model, glob, root=False):
            while isinstance(layer, Wrapper):
                layer = layer.module
            chosen.setdefault(id(layer), (tree_name(path), layer, style))
    swaps: dict[int, tuple[str, Param]] = {}
    for name, layer, style in chosen.values():
        for key, new in splitter.split(layer, style, name or type(layer).__name__).items():
            old = _declared(layer, key)
            first, earlier = swaps.setdefault(id(old), (f"{name}.{key}", new))
            if earlier != new:
                raise ValueError(
                    f"{first} and {name}.{key} are tied, but their styles split them differently. "
                    "Give a style to one of them, and the other follows."
                )
    return swap_leaves(model, {key: new for key, (_, new) in swaps.items()})


@dataclass(frozen=True)
class Splitter:
    """Splits layers' parameters `ways` ways, over one axis of a mesh."""

    mesh: Mesh
    axis: str
    ways: int

    @classmethod
    def on(cls, mesh: Mesh, axis: str, user: str) -> "Splitter":
        twin = auto_twin(mesh)
        return cls(twin, axis, axis_size(twin, axis, user))

    def split(self, layer: Any, style: Style, name: str) -> dict[str, Param]:
        """The new declarations of the layer `name`, by their paths within it."""
        kind, parts = _parse(layer, style, name)
        if kind == "heads":
            return self._heads(layer, name)
        outputs = int(getattr(layer, "transposed", False))
        if kind == "row":
            return {"weight": self._param(_declared(layer, "weight"), 1 - outputs, f"{name}.weight")}
        result = {}
        for key, dim in {"weight": outputs, "bias": 0}.items():
            if (param := _declared(layer, key)) is not None:
                size = param.shape[dim]
                layout = self._padded(dim, size) if kind == "vocab" else self._fused(dim, size, parts, name)
                result[key] = self._param(param, dim, f"{name}.{key}", layout)
        return result

    def _heads(self, layer: Any, name: str) -> dict[str, Param]:
        if layer.num_heads % self.ways:
            raise ValueError(
                f"{name}: {layer.num_heads} heads do not divide over the {self.ways} devices of the mesh axis "
                f"{self.axis!r}. Use a mesh axis whose size divides {layer.num_heads}."
            )
        output = _declared(layer.out_proj, "weight")
        result = {"out_proj.weight": self._param(output, 1, f"{name}.out_proj.weight")}
        for key in ("in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
            if (param := _declared(layer, key)) is not None:
                layout = self._fused(0, param.shape[0], 3 if key.startswith("in_") else 1, name)
                result[key] = self._param(param, 0, f"{name}.{key}", layout)
        return result

    def _param(self, param: Param, dim: int, name: str, layout: AxisLayout | None = None) -> Param:
        spec: tuple[Any, ...] = (*[None] * dim, self.axis)
        if layout is None:
            checked_spec(self.mesh, spec, param.shape, name)
        else:
            spec = layout.stored_spec(spec)
        return param.with_(placement=named(self.mesh, spec), layout=layout)

    def _padded(self, dim: int, size: int) -> Padded | None:
        extra = -size % math.lcm(VOCABULARY_MULTIPLE, self.ways)
        return Padded(dim, size + extra) if extra else None

    def _fused(self, dim: int, size: int, parts: Parts, name: str) -> Fused | None:
        sizes = (size // max(parts, 1),) * parts if isinstance(parts, int) else tuple(parts)
        if sum(sizes) != size or not all(isinstance(part, int) and part > 0 for part in sizes):
            raise ValueError(
                f"{name}: cannot cut {size} output features into the parts {parts!r}. Give a number of parts "
                f"that divides {size}, or sizes that add up to it."
            )
        if len(sizes) == 1:
            return None
        if any(part % self.ways for part in sizes):
            raise ValueError(
                f"{name}.weight: the parts {sizes} do not each divide over the {self.ways} devices of the mesh "
                f"axis {self.axis!r}. Use a mesh axis whose size divides {math.gcd(*sizes)}."
            )
        return Fused(dim, sizes, self.ways)


def _declared(layer: Any, key: str) -> Any:
    """The parameter at a dotted path, or None. For a normalised weight it is the one that has its shape."""
    *parents, name = key.split(".")
    owner = reduce(getattr, parents, layer)
    leaf = getattr(owner, name, None)
    return own_leaves(owner.parametrizations[name])[-1][1] if isinstance(leaf, Parametrized) else leaf


def _parse(layer: Module, style: Any, name: str) -> tuple[str, Parts]:
    """A style's name and parts. Raises unless it applies to `layer`."""
    match style:
        case str(kind) if kind in _LAYERS:
            parts: Any = 1
        case ("column" as kind, int() | [*_] as parts):
            pass
        case _:
            raise ValueError(
                f'{name}: expected a style among {list(_LAYERS)} or ("column", parts), got {style!r}.'
            )
    if not isinstance(layer, _LAYERS[kind]):
        wanted = " or ".join(cls.__name__ for cls in _LAYERS[kind])
        raise TypeError(
            f"{name}: the style {kind!r} applies to {wanted}, got {type(layer).__name__}. Name the layers inside "
            'it, as in {"*.self_attn": "heads", "*.linear1": "column", "*.linear2": "row"}, or place its '
            "leaves with a Plan's rules."
        )
    return kind, parts
