"""Dropout layers. They do nothing outside training."""

from jax import Array

from funcnn import functional as F
from funcnn.core import Module
from funcnn.functional.dropout import check_depth_mode, check_probability

__all__ = [
    "AlphaDropout",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
    "StochasticDepth",
]


class _Dropout(Module):
    """What the dropout layers share: `p`, and a key only when a mask is drawn."""

    def __init__(self, p: float = 0.5) -> None:
        check_probability(p)
        self.p = p

    def _rng(self) -> Array | None:
        return self.next_rng() if self.training and 0 < self.p < 1 else None


class Dropout(_Dropout):
    """In training, zeroes each value with probability `p` and scales the others by `1 / (1 - p)`."""

    def forward(self, input: Array) -> Array:
        return F.dropout(input, self.p, self.training, rng=self._rng())


class Dropout1d(_Dropout):
    """Dropout of whole channels of `(N, C, L)` or `(C, L)`."""

    def forward(self, input: Array) -> Array:
        return F.dropout1d(input, self.p, self.training, rng=self._rng())


class Dropout2d(_Dropout):
    """Dropout of whole channels of `(N, C, H, W)`."""

    def forward(self, input: Array) -> Array:
        return F.dropout2d(input, self.p, self.training, rng=self._rng())


class Dropout3d(_Dropout):
    """Dropout of whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`."""

    def forward(self, input: Array) -> Array:
        return F.dropout3d(input, self.p, self.training, rng=self._rng())


class AlphaDropout(_Dropout):
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1."""

    def forward(self, input: Array) -> Array:
        return F.alpha_dropout(input, self.p, self.training, rng=self._rng())


class FeatureAlphaDropout(_Dropout):
    """Alpha dropout of whole channels of `(N, C, ...)`."""

    def forward(self, input: Array) -> Array:
        return F.feature_alpha_dropout(input, self.p, self.training, rng=self._rng())


class StochasticDepth(_Dropout):
    """In training, zeroes a residual branch with probability `p`, and otherwise scales it by `1 / (1 - p)`.

    `mode` is `"row"` to decide for each row of the batch, as timm's `DropPath` does, or `"batch"` to decide once.
    """

    def __init__(self, p: float, mode: str) -> None:
        super().__init__(p)
        check_depth_mode(mode)
        self.mode = mode

    def forward(self, input: Array) -> Array:
        return F.stochastic_depth(input, self.p, self.mode, self.training, rng=self._rng())
