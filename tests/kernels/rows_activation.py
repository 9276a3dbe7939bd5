import funcnn.functional as F
from tests.kernels.row import Row

ROWS = [Row("silu", F.silu, [(2, 3, 4, 5)])]
