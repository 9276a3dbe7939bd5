"""Layers that move values: reshaping, padding and resizing."""

import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

LINE, IMAGE, VOLUME = normal(2, 2, 4), normal(2, 4, 2, 4), normal(2, 1, 2, 3, 2)


class Warp(fn.Module):
    def forward(self, x, grid):
        return fn.functional.grid_sample(x, grid, padding_mode="reflection")


ROWS = [
    Row(fn.Identity(), LINE),
    Row(fn.Flatten(), IMAGE),
    Row(fn.Unflatten(2, (2, -1)), LINE),
    Row(fn.Upsample(scale_factor=1.5, mode="linear"), LINE, label="linear"),
    Row(fn.Upsample((3, 5), mode="bicubic"), IMAGE, label="bicubic"),
    Row(fn.Upsample(3, mode="area"), LINE, label="area"),
    Row(fn.UpsamplingNearest2d(scale_factor=(2, 1.5)), IMAGE),
    Row(fn.UpsamplingBilinear2d(scale_factor=2), IMAGE),
    Row(fn.PixelShuffle(2), IMAGE),
    Row(fn.PixelUnshuffle(2), IMAGE),
    Row(fn.ChannelShuffle(2), IMAGE),
    Row(fn.Unfold(2, padding=(0, 1), stride=(2, 1)), IMAGE),
    Row(fn.Fold((2, 3), (1, 2)), LINE),
    Row(Warp(), IMAGE, normal(2, 1, 3, 2) / 2),
]
for rank, x in enumerate([LINE, IMAGE, VOLUME], 1):
    padding = (1, -1, 0, 1, 1, 0)[: 2 * rank]
    ROWS.append(Row(getattr(fn, f"ConstantPad{rank}d")(padding, 1.5), x))
    for kind in ("Zero", "Reflection", "Replication", "Circular"):
        ROWS.append(Row(getattr(fn, f"{kind}Pad{rank}d")(padding), x))
