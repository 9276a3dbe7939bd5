import numpy as np

from funcnn.sharding import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, mesh
from tests.catalogue.row import Row
from tests.data import normal


def rows_on(mesh):
    return [
        Row(ColumnParallelLinear(3, 6, mesh=mesh, parts=(4, 2)), normal(2, 3)),
        Row(RowParallelLinear(4, 3, mesh=mesh), normal(2, 4)),
        Row(VocabParallelEmbedding(70, 3, mesh=mesh), np.array([[1, 69], [0, 1]])),
    ]


ROWS = rows_on(mesh(model=2))
