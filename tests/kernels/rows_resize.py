from functools import partial

import funcnn.functional as F
from tests.kernels.row import Row

branch = partial(Row, every_transform=False)
IMAGE = [(2, 16, 4, 5)]

ROWS = [
    Row("bilinear", partial(F.interpolate, size=(7, 3), mode="bilinear"), IMAGE),
    branch("lanczos", partial(F.interpolate, size=(2, 7), mode="lanczos", antialias=True), IMAGE),
    branch("nearest", partial(F.interpolate, size=(8, 3)), IMAGE),
    branch("linear, few channels", partial(F.interpolate, size=7, mode="linear"), [(2, 2, 4)]),
]
