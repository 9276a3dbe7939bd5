"""Pooling and resizing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.operators.bridge import sizes
from funcnn.interop.torch_import.registry import aten, rule


def _pool(function: Callable[..., Any], x: Array, *options: Any) -> Any:
    return function(x, *sizes(options))


for _rank in (1, 2, 3):
    for _name in (f"max_pool{_rank}d", f"avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d"):
        rule(getattr(aten, _name))(partial(_pool, getattr(F, _name)))
    for _name, _suffix in ((f"max_pool{_rank}d", "_with_indices"), (f"adaptive_max_pool{_rank}d", "")):
        rule(getattr(aten, _name + _suffix))(partial(_pool, partial(getattr(F, _name), return_indices=True)))


rule(aten._adaptive_avg_pool2d)(F.adaptive_avg_pool2d)
rule(aten._adaptive_avg_pool3d)(F.adaptive_avg_pool3d)


def _nearest(mode: str, x: Array, size: Any, scales: Any) -> Array:
    return F.interpolate(x, size, scales, mode)


def _smooth(mode: str, antialias: bool, x: Array, size: Any, align_corners: bool, scales: Any) -> Array:
    return F.interpolate(x, size, scales, mode, align_corners, antialias=antialias)


def _antialiased(mode: str, x: Array, size: Any, align_corners: bool, *scales: Any) -> Any:
    return NotImplemented if any(scales) else _smooth(mode, True, x, size, align_corners, None)


for _rank in (1, 2, 3):
    rule(getattr(aten, f"upsample_nearest{_rank}d").vec)(partial(_nearest, "nearest"))
    rule(getattr(aten, f"_upsample_nearest_exact{_rank}d").vec)(partial(_nearest, "nearest-exact"))
for _mode, _rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    rule(getattr(aten, f"upsample_{_mode}{_rank}d").vec)(partial(_smooth, _mode, False))
for _mode in ("bilinear", "bicubic"):
    rule(getattr(aten, f"_upsample_{_mode}2d_aa").vec)(partial(_smooth, _mode, True))
    rule(getattr(aten, f"_upsample_{_mode}2d_aa").default)(partial(_antialiased, _mode))
