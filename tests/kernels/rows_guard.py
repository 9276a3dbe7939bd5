from funcnn.ops.entries import entries
from funcnn.ops.guard import updated_if
from tests.kernels.row import Row


def step(inputs):
    return [inputs[0] - 0.1 * inputs[1] ** 2]


def either_way(weight, grad):
    return [updated_if(ok, [weight], [weight, grad], update=step) for ok in (grad[0] > 0, grad[0] <= 0)]


ROWS = [Row("guarded update", either_way, [(4, 3), (3,)]), Row("entries", entries, [(4,)])]
