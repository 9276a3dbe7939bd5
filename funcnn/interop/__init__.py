"""Bridges to Flax and PyTorch. Each imports its library when it is first called."""

from funcnn.interop.comparison import compare
from funcnn.interop.flax_bridge import from_flax, to_flax
from funcnn.interop.torch_import import Imported, Output, TracingError, from_torch, register_operator
from funcnn.interop.torch_optimizer import optimizer_from_torch, optimizer_to_torch

__all__ = [
    "Imported",
    "Output",
    "TracingError",
    "compare",
    "from_flax",
    "from_torch",
    "optimizer_from_torch",
    "optimizer_to_torch",
    "register_operator",
    "to_flax",
]
