from functools import partial

import numpy as np

import funcnn.functional as F
from tests.kernels.row import Row

padded, strided = partial(F.conv2d, padding=1), partial(F.conv2d, stride=2, padding=1)
# Between them, these reach every form that a CPU can choose.
BRANCHES = {
    "dense": (padded, (8, 20, 6, 6), (8, 20, 3, 3)),
    "dense strided": (strided, (8, 3, 7, 6), (5, 3, 3, 3)),
    "dense strided, all axes in one pass": (strided, (8, 16, 7, 6), (40, 16, 3, 3)),
    "dense narrow": (
        partial(F.conv2d, stride=(1, 2), padding=1, dilation=(2, 1)),
        (8, 4, 7, 6),
        (3, 4, 3, 2),
    ),
    "dense 1-D": (partial(F.conv1d, padding=2, dilation=2), (8, 8, 12), (20, 8, 3)),
    "dense 1-D, narrowing": (partial(F.conv1d, padding=2, dilation=2), (8, 20, 12), (8, 20, 3)),
    "dense 3-D": (partial(F.conv3d, padding=(0, 1, 0)), (8, 8, 4, 3, 4), (4, 8, 2, 3, 2)),
    "transposed": (partial(F.conv_transpose2d, stride=2, padding=1), (8, 32, 4, 4), (32, 16, 4, 4)),
    "pointwise": (partial(F.conv2d, stride=(1, 2)), (8, 4, 5, 6), (6, 4, 1, 1)),
    "few positions": (padded, (8, 3, 2, 1), (40, 3, 3, 3)),
    "few positions, 2×2": (partial(F.conv2d, stride=(2, 1), padding=(1, 0)), (8, 3, 3, 2), (40, 3, 2, 2)),
    "side by side": (padded, (64, 48, 5, 7), (24, 48, 3, 3)),
    "bands side by side": (padded, (8, 32, 16, 32), (32, 32, 3, 3)),
    "narrow stem": (padded, (8, 3, 16, 16), (32, 3, 7, 7)),
    "grouped": (partial(padded, groups=3), (8, 6, 6, 6), (12, 2, 3, 3)),
    "grouped strided": (partial(strided, groups=3), (8, 6, 7, 6), (12, 2, 3, 3)),
    "grouped 3-D": (
        partial(F.conv3d, stride=(1, 1, 2), padding=(0, 1, 0), groups=2),
        (8, 32, 3, 3, 4),
        (6, 16, 2, 3, 2),
    ),
    "depthwise": (partial(F.conv2d, padding=(1, 0), groups=8), (8, 8, 12, 5), (8, 1, 3, 3)),
    "depthwise strided, multiplied": (partial(strided, groups=4), (8, 4, 7, 6), (8, 1, 3, 3)),
    "depthwise, in blocks": (partial(F.conv2d, padding=(3, 0), groups=3), (8, 3, 9, 9), (3, 1, 8, 7)),
}


def scaled(function):
    """Long sums of unit normals would leave the sine of the result no correct digit."""
    return lambda x, w, *bias: function(x, w * (2 / np.prod(w.shape[1:])) ** 0.5, *bias)


ROWS = [
    Row("convolution", partial(F.conv1d, stride=2, padding=1, groups=2), [(2, 4, 6), (6, 2, 3), (6,)]),
    *(Row(name, scaled(f), shapes, every_transform=False) for name, (f, *shapes) in BRANCHES.items()),
]
