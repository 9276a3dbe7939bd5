import numpy as np

import funcnn.functional as F
from tests.kernels.row import Row


def batch(x, *affine):
    return F.batch_norm(
        x, np.zeros(x.shape[1], "float32"), np.ones(x.shape[1], "float32"), *affine, training=True
    )


def evaluation(x, weight, bias, mean, spread):
    return F.batch_norm(x, mean, 1 + spread**2, weight, bias)[0]


def layer(x, *affine):
    return F.layer_norm(x, x.shape[-1], *affine)


IMAGE, VECTOR = (2, 4, 3, 5), (4,)
BRANCHES = {
    "batch norm, large": (batch, [(4, 8, 32, 32), (8,), (8,)]),
    "batch norm of rows, no weight": (batch, [(6, 3)]),
    "instance norm": (lambda x, w: F.instance_norm(x, weight=w)[0], [(2, 4, 7), VECTOR]),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [IMAGE, VECTOR, VECTOR]),
    "group norm of rows, only a bias": (lambda x, b: F.group_norm(x, 2, None, b), [(2, 8), (8,)]),
    "layer norm, large": (layer, [(2, 128, 128), (128,), (128,)]),
}
ROWS = [
    Row("batch norm", batch, [IMAGE, VECTOR, VECTOR]),
    Row("batch norm in evaluation", evaluation, [IMAGE, *[VECTOR] * 4]),
    *(Row(name, *case, every_transform=False) for name, case in BRANCHES.items()),
]
