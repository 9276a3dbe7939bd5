import numpy as np

from funcnn.ops.grouped import grouped_product
from tests.kernels.row import Row


def ending_at(*ends):
    return lambda x, weights: grouped_product(x, weights, np.array(ends, np.int32))


ROWS = [
    *(
        Row(f"grouped, {platform}", ending_at(1, 1, 9, 10), [(10, 3), (4, 3, 5)], platform)
        for platform in ("cpu", "cuda", "tpu")
    ),
    Row("grouped, few rows", ending_at(0, 2, 2, 3, 3), [(4, 3), (5, 3, 2)], every_transform=False),
]
