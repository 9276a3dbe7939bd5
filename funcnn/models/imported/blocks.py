"""Which layers of an imported model are its blocks, for `remat=`."""

from collections.abc import Iterator

from funcnn.core import Module
from funcnn.core.node import children, walk_leaves
from funcnn.interop import Imported
from funcnn.models.imported.model import Pretrained


def blocks_of(model: Module) -> list[Module]:
    """The blocks of an imported model, and none for any other."""
    if not isinstance(model, Pretrained):
        return []
    return list(_marked(model, model.origin()[0].blocks)) or list(_listed(model))


def _marked(module: Module, kinds: tuple[type, ...]) -> Iterator[Module]:
    """The outermost layers of the classes that the library's own checkpointing recomputes."""
    for _, child in children(module):
        is_block = isinstance(child, Imported) and issubclass(child.torch_class, kinds)
        yield from [child] if is_block else _marked(child, kinds)


def _listed(module: Module) -> Iterator[Module]:
    """The innermost entries of lists that are made of other layers."""
    for name, child in children(module):
        inner = list(_listed(child))
        is_block = name.isdigit() and isinstance(child, Imported) and _has_weighted_layers(child)
        yield from inner or [child] * is_block


def _has_weighted_layers(module: Module) -> bool:
    return any(next(walk_leaves(child), None) for _, child in children(module))
