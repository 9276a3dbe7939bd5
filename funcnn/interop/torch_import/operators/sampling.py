"""Reading an image at given points, or in patches."""

from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.functional.sampling import MODES, PADDING_MODES
from funcnn.interop.torch_import.operators.bridge import is_float
from funcnn.interop.torch_import.registry import aten, rule


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    return F.grid_sample(x, grid, MODES[mode], PADDING_MODES[padding], align_corners)


rule(aten.affine_grid_generator)(F.affine_grid)
rule(aten.im2col)(F.unfold)


@rule(aten.col2im)
def fold(x: Array, *options: Any) -> Any:
    return F.fold(x, *options) if is_float(x) else NotImplemented
