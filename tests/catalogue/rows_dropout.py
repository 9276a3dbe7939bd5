import funcnn as fn
from tests.catalogue.row import Row
from tests.data import normal

ROWS = [
    Row(fn.Dropout(0.3), normal(2, 4), train=True),
    Row(fn.Dropout1d(0.3), normal(2, 4, 2), train=True),
    Row(fn.Dropout2d(0.3), normal(2, 4, 2, 2), train=True),
    Row(fn.Dropout3d(0.3), normal(2, 4, 2, 1, 2), train=True),
    Row(fn.AlphaDropout(0.3), normal(2, 4), train=True),
    Row(fn.FeatureAlphaDropout(0.3), normal(2, 4, 2), train=True),
    Row(fn.StochasticDepth(0.3, "row"), normal(4, 2), train=True),
]
