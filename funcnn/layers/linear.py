"""The fully connected layer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import funcnn.functional as F
from funcnn import init
from funcnn.core import Module, Param, stored
from funcnn.core.module import scope_of
from funcnn.core.precision import product_operands
from funcnn.core.split import keep_batch_split
from funcnn.layers.layouts import AxisLayout, Fused, Padded, laid_out
from funcnn.ops.projected_loss import Projection

__all__ = ["Linear"]


class Linear(Module):
    """`y = x @ weight.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    The weight is `(out_features, in_features)`. With `transposed=True` it is `(in_features, out_features)`,
    as GPT-2's checkpoints store it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
        transposed: bool = False,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.transposed = transposed
        draw = init.fan_in_uniform(in_features)
        shape = (in_features, out_features) if transposed else (out_features, in_features)
        self.weight = Param(shape, draw, dtype)
        self.bias = Param((out_features,), draw, dtype) if bias else None

    def forward(self, input: Array) -> Array:
        layout = self._output_layout()
        if layout is None:
            # Not `self.weight`, which FP8Linear rounds for the parents that read it.
            weight = vars(self)["weight"]._load(stored(self, "weight"))
            output = self._affine(input, weight.T if self.transposed else weight, self.bias)
            # FSDP splits a Scan's weights by their outputs, and XLA would pass that on in place of the batch's split.
            return keep_batch_split(output) if scope_of(self).layer else output
        weight = layout.arrange(laid_out(self, "weight"))
        bias = (
            None if vars(self)["bias"] is None else self._arranged_bias(dataclasses.replace(layout, axis=0))
        )
        output = self._affine(input, weight.T if self.transposed else weight, bias)
        return layout.restore(output, self.out_features)

    def _affine(self, x: Array, weight: Array, bias: Array | None) -> Array:
        """The product with an `(out, in)` weight. A subclass may compute it another way."""
        return F.linear(x, weight, bias)

    def _projection(self, x: Array) -> tuple[Any, Any] | None:
        """This layer as a tree `project` and arrays of `rows`, such that `project` maps any of those to its outputs.

        A padded vocabulary stays padded. None if a subclass computes the output in a way of its own.
        """
        kinds = type(self).__mro__
        owners = [next(kind for kind in kinds if name in vars(kind)) for name in ("_affine", "_deferred")]
        if type(self).forward is not Linear.forward or owners[0] is not owners[1]:
            return None
        if isinstance(layout := self._output_layout(), Padded):
            weight = laid_out(self, "weight")
            bias = None if self.bias is None else self._arranged_bias(dataclasses.replace(layout, axis=0))
        else:
            weight, bias = vars(self)["weight"]._load(stored(self, "weight")), self.bias
        return self._deferred(x, weight.T if self.transposed else weight, bias)

    def _deferred(self, x: Array, weight: Array, bias: Array | None) -> tuple[Any, Array]:
        """`_affine`, in the form of `_projection`."""
        x, _ = product_operands(input=x, weight=weight)
        return Projection.of(weight, bias, x.dtype), x

    def _plus_product(self, output: Array, x: Array, weight: Array) -> Array:
        """This layer's `output` plus `x @ weight.T`, which leaves the parts of a fused layer on their devices."""
        layout = self._output_layout()
        if not isinstance(layout, Fused):
            return output + F.linear(x, weight)
        pairs = zip(lax.split(output, layout.parts, output.ndim - 1), layout.split_rows(weight), strict=True)
        return jnp.concatenate([part + F.linear(x, rows) for part, rows in pairs], -1)

    def _output_layout(self) -> AxisLayout | None:
        layout = vars(self)["weight"].layout
        return layout if isinstance(layout, AxisLayout) and layout.axis == int(self.transposed) else None

    def _arranged_bias(self, layout: AxisLayout) -> Array:
        # A head that is tied to a padded table has a plain bias of its own.
        matching = vars(self)["bias"].layout == layout
        return layout.arrange(laid_out(self, "bias") if matching else layout.pack(jnp.asarray(self.bias)))
