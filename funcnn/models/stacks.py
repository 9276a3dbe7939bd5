"""`scan=` and `remat=`: a model's blocks under one `Scan`, and each in a `Remat`."""

from collections.abc import Callable
from typing import Any

from funcnn.core import Module
from funcnn.core.node import altered, children, walk
from funcnn.core.rewrite import rebuild
from funcnn.layers import Remat, Scan
from funcnn.models import imported
from funcnn.models.decoder import Decoder
from funcnn.models.varying import Varying

Policy = bool | Callable[..., Any]


def restacked(model: Module, scan: bool, remat: Policy) -> Any:
    """A newly built model with the same keys, initial values and results, whose blocks run as asked."""
    if not isinstance(scan, bool):
        raise TypeError(f"expected True or False for scan, got {scan!r}.")
    if not isinstance(remat, bool) and not callable(remat):
        raise TypeError(
            f"expected True, False or a policy such as jax.checkpoint_policies.dots_saveable for remat, got {remat!r}."
        )
    if not scan and not remat:
        return model
    stacks = [module for _, module in walk(model) if _block_lists(module)]
    kind = getattr(model, "torch_class", type(model)).__name__
    if scan and not any(isinstance(module, Decoder) for module in stacks):
        raise NotImplementedError(
            f"scan=True needs one of funcnn's own decoder-only families, such as GPT-2 or Llama, and this "
            f"{kind} is not one. Leave scan out."
        )
    imported_blocks = {id(block) for block in imported.blocks_of(model)}
    if not stacks and not imported_blocks:
        raise NotImplementedError(
            f"remat= does not know the blocks of this {kind}. Name them yourself: "
            'fn.replace(model, fn.Remat, "layers.*").'
        )

    def wrapped(block: Module) -> Module:
        return Remat(block, policy=None if remat is True else remat) if remat else block

    def stacked(blocks: Any) -> Module:
        if scan:
            return Scan(wrapped(_joined(list(blocks))), len(blocks))
        return altered(blocks, {name: wrapped(block) for name, block in children(blocks)})

    def visit(old: Module, module: Module) -> Module:
        if id(old) in imported_blocks:
            return wrapped(module)
        lists = {name: stacked(getattr(module, name)) for name in _block_lists(module)}
        return module.with_(**lists) if lists else module

    return rebuild(model, visit)


def _block_lists(module: Module) -> tuple[str, ...]:
    """The names of the children that hold a module's blocks. A family's class declares them."""
    return getattr(type(module), "block_lists", ())


def _joined(blocks: list[Module]) -> Module:
    """The block that stands for all of a decoder's, which differ only in the settings of their attention."""
    layers = [layer for block in blocks for _, layer in walk(block) if isinstance(layer, Varying)]

    def join(_: Module, module: Module) -> Module:
        if not isinstance(module, Varying):
            return module
        return module.joined([layer for layer in layers if type(layer) is type(module)])

    first, *others = (rebuild(block, join) for block in blocks)
    for index, block in enumerate(others, 1):
        if block != first:
            raise NotImplementedError(
                f"scan=True needs blocks that are alike, and block {index} differs from block 0. Leave scan out."
            )
    return first
