"""Looking inside a model: the outputs of its layers, and a table of its arrays."""

import functools
import io
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.markup import escape
from rich.table import Table

from funcnn.core import Module, Wrapper
from funcnn.core.module import scope_of
from funcnn.core.node import altered
from funcnn.core.paths import tree_name
from funcnn.core.rewrite import rebuild
from funcnn.core.scope import gather
from funcnn.core.selection import Where, select
from funcnn.core.slots import Placer, Slot, check_placer, slots
from funcnn.layers.experts import Recorded

__all__ = ["capture", "summary"]


class Capture(Wrapper):
    """Returns `(output, {path: output})` for the marked modules inside it."""

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._record(self.module, *args, **kwargs)

    def _fn_entry(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._record, self.module._fn_entry(method))

    def _record(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        scope = scope_of(self)
        recorded = scope.frame.effects.captured
        start = len(recorded)
        output = call(*args, **kwargs)
        outputs: dict[str, Any] = {}
        calls: Counter[str] = Counter()
        for path, value in (item for item in recorded[start:] if not isinstance(item[1], Recorded)):
            name = tree_name(path[len(scope.path) :])
            calls[name] += 1
            outputs[name if calls[name] == 1 else f"{name}#{calls[name]}"] = value
        recorded[start:] = [item for item in recorded[start:] if isinstance(item[1], Recorded)]
        return output, outputs


def capture(model: Module, where: Where) -> Module:
    """A model with the same trees that returns `(output, {path: output})` for the chosen modules.

    Paths are those of a state dict. A second call of the module at one path is under `"path#2"`, and so on.
    """
    # A wrapper shares its path with the module inside it, and the outer one gives that path's output.
    chosen = {id(module) for module in dict(reversed(select(model, where))).values()}

    def mark(old: Module, new: Module) -> Module:
        return altered(new, {"_fn_mode": new._fn_mode._replace(captured=True)}) if id(old) in chosen else new

    return Capture(rebuild(model, mark))


class _Text(str):
    """A string that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summary(
    model: Module, params: Mapping[str, Any] | None = None, *, sharding: Placer | Sharding | None = None
) -> str:
    """A table of every stored leaf's shape, dtype, count, bytes and placement. It makes no arrays.

    Args:
        model: The model.
        params: Report the dtypes and placements of these arrays, in place of the declared ones.
        sharding: Report the placements that this `Plan` or sharding would give.
    """
    check_placer(model, sharding)
    given = {} if params is None else gather(model, params, "params")
    table = Table("name", "kind", "shape", "dtype", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("count", justify="right")
    table.add_column("bytes", justify="right")
    table.add_column("placement")
    totals: Counter[str] = Counter()
    for slot in slots(model).values():
        value = given.get(slot.name)
        if value is None:
            value = jax.eval_shape(slot.encode, jax.ShapeDtypeStruct(slot.shape, slot.dtype()))
        arrays = jax.tree.leaves(value)
        placement = slot.sharding(sharding)
        if sharding is None and slot.name in given:
            placement = getattr(arrays[0], "sharding", None)
        kind = ("trainable" if slot.leaf.trainable else "frozen") if slot.is_param else "buffer"
        count = math.prod(slot.stack + slot.leaf.shape)
        size = sum(array.size * array.dtype.itemsize for array in arrays)
        totals.update({kind: count, "bytes": size})
        cells = [
            _names(slot),
            kind,
            slot.shape,
            arrays[0].dtype,
            f"{count:,}",
            f"{size:,}",
            _describe(placement),
        ]
        table.add_row(*(escape(str(cell)) for cell in cells))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    footer = (
        f"{totals['trainable'] + totals['frozen']:,} parameters ({totals['trainable']:,} trainable) and "
        f"{totals['buffer']:,} buffer values, in {decimal(totals['bytes'])}"
    )
    return _Text("\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), footer]))


def _names(slot: Slot) -> str:
    return " = ".join(map(tree_name, slot.paths))


def _describe(placement: Sharding | None) -> str:
    if placement is None or placement.num_devices == 1:
        return "one device"
    if placement.is_fully_replicated:
        return f"replicated on {placement.num_devices} devices"
    return str(placement.spec if isinstance(placement, NamedSharding) else placement)
