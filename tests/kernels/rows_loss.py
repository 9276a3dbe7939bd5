import numpy as np

import funcnn.functional as F
from funcnn.ops.projected_loss import together
from tests.kernels.row import Row

IDS = np.array([[0, 2], [-100, 1], [2, 2], [1, 0]])

ROWS = [
    Row("gradients together", lambda *arrays: together(list(arrays)), [(4, 3), (2, 3)], "cuda"),
    Row("cross entropy", lambda x: F.cross_entropy(x, IDS[:, 0]), [(4, 3)]),
    Row(
        "cross entropy, weighted and smoothed",
        lambda x: F.cross_entropy(x, IDS, np.float32([1, 2, 3]), reduction="none", label_smoothing=0.1),
        [(4, 3, 2)],
        every_transform=False,
    ),
]
