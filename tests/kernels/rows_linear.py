import funcnn.functional as F
from tests.kernels.row import Row

ROWS = [
    Row("linear, widening", F.linear, [(4, 16, 4), (32, 4), (32,)]),
    Row("linear, narrowing", F.linear, [(16, 32), (8, 32)], every_transform=False),
    Row(
        "linear, half", F.linear, [(64, 4), (32, 4), (1,)], dtype="bfloat16", tol=0.02, every_transform=False
    ),
]
