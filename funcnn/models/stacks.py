"""`scan=` and `remat=`: a model's blocks under one `Scan`, and each in a `Remat`."""

from collections.abc import Callable
from typing import Any

from funcnn.core import Module
from funcnn.core.node import walk
from funcnn.core.rewrite import rebuild
from funcnn.layers import Remat, Scan
from funcnn.models.blocks import CausalAttend
from funcnn.models.decoder import Decoder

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
    if not any(isinstance(module, Decoder) for _, module in walk(model)):
        raise NotImplementedError(
            f"{'scan' if scan else 'remat'}= is implemented for GPT-2, Llama, Mistral and Qwen2, and this "
            f"{type(model).__name__} is none of them. To recompute its blocks, name them: "
            'fn.replace(model, fn.Remat, "encoder.layer.*").'
        )

    def wrapped(block: Module) -> Module:
        return Remat(block, policy=None if remat is True else remat) if remat else block

    def visit(_: Module, module: Module) -> Module:
        if not isinstance(module, Decoder):
            return module
        blocks = list(getattr(module, module.blocks_name))
        stack = Scan(wrapped(_joined(blocks)), len(blocks)) if scan else list(map(wrapped, blocks))
        return module.with_(**{module.blocks_name: stack})

    return rebuild(model, visit)


def _joined(blocks: list[Module]) -> Module:
    """The block that stands for all of a decoder's, which differ only in the settings of their attention."""
    layers = [layer for block in blocks for _, layer in walk(block) if isinstance(layer, CausalAttend)]
    return rebuild(blocks[0], lambda _, new: new.joined(layers) if isinstance(new, CausalAttend) else new)
