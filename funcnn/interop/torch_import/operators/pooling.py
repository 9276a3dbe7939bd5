"""Pooling and resizing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rule


def _pool(function: Callable[..., Any], x: Array, *options: Any) -> Any:
    # An empty stride is the kernel's size, and one number in a list stands for every axis.
    sizes = [(o[0] if len(o) == 1 else o or None) if isinstance(o, list) else o for o in options]
    return function(x, *sizes)


for _rank in (1, 2, 3):
    for _name in (f"max_pool{_rank}d", f"avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d"):
        rule(getattr(aten, _name))(partial(_pool, getattr(F, _name)))
    for _name, _suffix in ((f"max_pool{_rank}d", "_with_indices"), (f"adaptive_max_pool{_rank}d", "")):
        rule(getattr(aten, _name + _suffix))(partial(_pool, partial(getattr(F, _name), return_indices=True)))


def _nearest(mode: str, x: Array, size: Any, scales: Any) -> Array:
    return F.interpolate(x, size, scales, mode)


def _smooth(mode: str, antialias: bool, x: Array, size: Any, align_corners: bool, scales: Any) -> Array:
    return F.interpolate(x, size, scales, mode, align_corners, antialias=antialias)


for _rank in (1, 2, 3):
    rule(getattr(aten, f"upsample_nearest{_rank}d").vec)(partial(_nearest, "nearest"))
    rule(getattr(aten, f"_upsample_nearest_exact{_rank}d").vec)(partial(_nearest, "nearest-exact"))
for _mode, _rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    rule(getattr(aten, f"upsample_{_mode}{_rank}d").vec)(partial(_smooth, _mode, False))
for _mode in ("bilinear", "bicubic"):
    rule(getattr(aten, f"_upsample_{_mode}2d_aa").vec)(partial(_smooth, _mode, True))
