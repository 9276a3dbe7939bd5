from functools import partial

import funcnn.functional as F
from tests.kernels.row import Row

branch = partial(Row, every_transform=False)
IMAGE = [(2, 2, 5, 4)]

ROWS = [
    Row("max pooling", lambda x: F.max_pool2d(x, (3, 2), 2, (1, 0)), IMAGE),
    branch("max pooling, adaptive", lambda x: F.adaptive_max_pool2d(x, (3, 2), True), IMAGE),
    branch("max pooling, dilated", lambda x: F.max_pool2d(x, 2, 1, 1, 2), IMAGE),
    branch("max pooling, long", lambda x: F.max_pool1d(x, 20, 1, 7), [(2, 2, 40)]),
    Row("average pooling", lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0)), IMAGE),
    branch("average pooling, adaptive", lambda x: F.adaptive_avg_pool2d(x, (3, 7)), IMAGE),
    Row("average pooling, global", lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
]
