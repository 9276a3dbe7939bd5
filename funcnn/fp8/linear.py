"""`FP8Linear`, and the conversion of a model's `Linear` layers to it."""

import dataclasses
import functools
import math
import operator
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from funcnn import init
from funcnn.core import Buffer, Module, Param, replace
from funcnn.core.node import altered, walk
from funcnn.core.precision import product_operands
from funcnn.core.selection import Where, select
from funcnn.fp8.product import BLOCK, Operand, Scaling, product
from funcnn.fp8.rounding import E4M3, largest, narrow, scale_for
from funcnn.fp8.tensor import WEIGHT_DTYPES, Scaled, check_dtype
from funcnn.functional.linear import check_features
from funcnn.layers import Linear
from funcnn.layers.experts import Experts
from funcnn.layers.layouts import AxisLayout, Fused
from funcnn.ops.linear import plus_bias

Recipe = Literal["tensorwise", "rowwise", "blockwise", "delayed"]

_HISTORY_LENGTH = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Product:
    """A layer's map from any rows of an input, whose scale fits `amax` if all rows share one."""

    weight: Operand
    bias: Array | None
    amax: Array | None
    scaling: Scaling = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        left = Operand(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), "input", axis=1)
        y = product(left if self.amax is None else left.round(self.amax), self.weight, self.scaling, x.dtype)
        y = y.reshape(*x.shape[:-1], y.shape[-1])
        return y if self.bias is None else plus_bias(y, self.bias)


class FP8Linear(Linear):
    """A `Linear` whose three products take float8 operands: e4m3, and e5m2 for the output's gradient.

    The output has the input's dtype, or `autocast`'s. The bias and its gradient are not rounded. A parent
    that reads `weight` in its `forward` gets it as the product rounds it.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether to add a bias.
        recipe: What shares a scale. "tensorwise": a whole operand. "rowwise": each vector that a product
            sums over. "blockwise": 1×128 pieces of activations and gradients, and 128×128 blocks of the
            weight. "delayed": as "tensorwise", but the input's scale fits the inputs of earlier training
            steps, whose largest magnitudes the non-persistent buffer `amax_history` holds.
        weight_dtype: float16, bfloat16 or float32 keeps the weight as a `ScalingTensor` of that dtype.
        history_length: How many steps "delayed" remembers; 16 by default.
        margin: "delayed" leaves room for inputs `2**margin` times those it remembers; 0 by default.
        dtype: The dtype of the parameters that are plain arrays.
        transposed: Whether the weight is `(in_features, out_features)`.
    """

    recipe: Recipe
    weight_dtype: jnp.dtype | None
    history_length: int | None
    margin: int | None
    amax_history: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: Recipe = "tensorwise",
        weight_dtype: DTypeLike | None = None,
        *,
        history_length: int | None = None,
        margin: int | None = None,
        dtype: DTypeLike | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype=dtype, transposed=transposed)
        settings = _settings(recipe, weight_dtype, history_length, margin)
        vars(self).update(_attributes(self.weight, settings))

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return self._rounded(value) if name == "weight" and "_fn_scope" in vars(self) else value

    def _rounded(self, weight: Array) -> Array:
        """The values that the forward product multiplies by. The gradient passes the rounding unchanged."""
        fixed = lax.stop_gradient(weight)
        if self.recipe == "blockwise":
            rows, columns = weight.shape
            padded = jnp.pad(fixed, ((0, -rows % BLOCK), (0, -columns % BLOCK)))
            blocks = padded.reshape(padded.shape[0] // BLOCK, BLOCK, padded.shape[1] // BLOCK, BLOCK)
            amax = largest(blocks, (1, 3)).repeat(BLOCK, 0).repeat(BLOCK, 1)[:rows, :columns]
        elif self.recipe == "rowwise":
            inputs = int(not self.transposed)
            amax = jnp.expand_dims(largest(fixed, inputs), inputs)
        else:
            amax = largest(fixed)
        scale = scale_for(amax, E4M3)
        rounded = narrow(fixed, scale, E4M3).astype(jnp.float32) * scale
        return rounded.astype(weight.dtype) + (weight - fixed)

    def _affine(self, x: Array, weight: Array, bias: Array | None) -> Array:
        project, rows = self._deferred(x, weight, bias)
        return project(rows)

    def _deferred(self, x: Array, weight: Array, bias: Array | None) -> tuple[Any, Array]:
        # A low-memory weight is decoded to float32 in any model, so its bias says how wide the model is.
        plain = weight if self.weight_dtype is None else x if bias is None else bias
        x, _ = product_operands(input=x, weight=plain)
        check_features(x, weight.shape[1])
        right = Operand(weight, "weight", axis=1)
        if self.recipe == "rowwise" or self.recipe == "blockwise":
            # Scales lie across the sum, so each product rounds its operands anew.
            return _Product(right, bias, None, self.recipe), x
        amax = self._delayed_amax(x) if self.recipe == "delayed" else largest(lax.stop_gradient(x))
        return _Product(right.round(), bias, amax, "tensorwise"), x

    def _output_layout(self) -> AxisLayout | None:
        layout = super()._output_layout()
        if self.recipe == "blockwise" and isinstance(layout, Fused):
            # The devices' order of the features would put others into a block than one device does.
            whole_blocks = len(set(layout.parts)) == 1 and layout.parts[0] % (BLOCK * layout.shards) == 0
            return layout if whole_blocks else None
        return layout

    def _delayed_amax(self, x: Array) -> Array:
        """The magnitude that the input's scale must fit. In training, records this input's."""
        history = self.amax_history
        if history.dtype != jnp.float32:
            raise TypeError(
                f"expected a float32 amax_history, got {history.dtype}. Cast only params, not state; "
                "model.init_state() makes a new history."
            )
        current = largest(x)
        if self.training:
            # One overflow must not spoil the scales of the steps after it.
            newest = jnp.where(jnp.isfinite(current), current, 0)
            self.update_buffers(amax_history=jnp.concatenate([newest[None], history[:-1]]))
        remembered = history.max()
        return jnp.where(remembered > 0, remembered, current) * 2.0 ** (self.margin or 0)


def _settings(
    recipe: Recipe, weight_dtype: Any, history_length: int | None, margin: int | None
) -> dict[str, Any]:
    """The checked arguments, with their defaults."""
    if recipe not in get_args(Recipe):
        raise ValueError(f"expected one of the recipes {', '.join(get_args(Recipe))}, got {recipe!r}.")
    if recipe == "delayed":
        history_length = _HISTORY_LENGTH if history_length is None else operator.index(history_length)
        margin = 0 if margin is None else operator.index(margin)
        if history_length < 1 or margin < 0:
            raise ValueError(
                f"expected history_length >= 1 and margin >= 0, got {history_length} and {margin}."
            )
    elif history_length is not None or margin is not None:
        raise ValueError(f'history_length and margin apply only to recipe="delayed", got {recipe!r}.')
    if weight_dtype is not None:
        weight_dtype = check_dtype("weight_dtype", weight_dtype, WEIGHT_DTYPES)
    return {
        "recipe": recipe,
        "weight_dtype": weight_dtype,
        "history_length": history_length,
        "margin": margin,
    }


def _larger(a: Array, b: Array) -> Array:
    # Models pickle, and `jnp.maximum` itself does not.
    return jnp.maximum(a, b)


def _attributes(weight: Param, settings: dict[str, Any]) -> dict[str, Any]:
    """What an `FP8Linear` holds beyond, or in place of, a `Linear`'s attributes."""
    encoding: Any = None if settings["weight_dtype"] is None else Scaled(settings["weight_dtype"])
    history = None
    if settings["recipe"] == "delayed":
        history = Buffer((settings["history_length"],), init.zeros, persistent=False).with_(merge=_larger)
    if encoding is None and not isinstance(weight.encoding, Scaled):
        encoding = weight.encoding
    weight = weight if weight.encoding == encoding else weight.with_(encoding=encoding)
    return settings | {"weight": weight, "amax_history": history}


@functools.cache
def _fp8_class(kind: type[Linear]) -> type[Linear]:
    """`kind` with FP8 products. A subclass of `Linear` keeps its own methods."""
    if issubclass(kind, FP8Linear):
        return kind
    if kind is Linear:
        return FP8Linear

    def reduce(self: Linear) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and no module has this one.
        return _blank, (kind,), self.__getstate__()

    return type(f"FP8{kind.__name__}", (kind, FP8Linear), {"__reduce__": reduce, "__module__": __name__})


def _blank(kind: type[Linear]) -> Linear:
    return object.__new__(_fp8_class(kind))


def convert_to_float8_training(
    model: Module,
    module_filter_fn: Where | None = None,
    *,
    recipe: Recipe = "tensorwise",
    weight_dtype: DTypeLike | None = None,
    history_length: int | None = None,
    margin: int | None = None,
) -> Any:
    """A new model whose `Linear` layers are `FP8Linear`s, with the same keys, ties and placement.

    The old `params` fit the new model. With `weight_dtype`, `new.init(key, reuse=params)` converts them;
    with `recipe="delayed"`, `new.init_state()` adds the histories.

    Args:
        model: A model or a bare `Linear`. It does not change.
        module_filter_fn: Which layers to convert: a predicate `(layer, dotted_name)`, which sees only
            `Linear` layers, or globs of their names. None converts all.
        recipe: As in `FP8Linear`. Experts get other tokens at each step, so for them "delayed" is "tensorwise".
        weight_dtype: As in `FP8Linear`.
        history_length: As in `FP8Linear`.
        margin: As in `FP8Linear`.
    """
    settings = _settings(recipe, weight_dtype, history_length, margin)
    if not isinstance(model, Module):
        raise TypeError(f"expected a funcnn Module, got {type(model).__module__}.{type(model).__name__}.")
    chosen = _chosen(model, module_filter_fn)

    experts = [module for _, module in walk(model) if isinstance(module, Experts) and recipe == "delayed"]
    current = {id(layer) for module in experts for _, layer in walk(module)}

    def build(layer: Linear) -> Linear:
        own = _settings("tensorwise", weight_dtype, None, None) if id(layer) in current else settings
        return altered(layer, _attributes(layer.weight, own), _fp8_class(type(layer)))

    return replace(model, build, lambda module, _: id(module) in chosen)


def compiler_options(model: Module) -> dict[str, Any] | None:
    """What XLA needs to know to compile a model's FP8 products well, if it has any.

    On a GPU it would time many Triton kernels for each product, which triples the compilation, and then call cuBLASLt.
    """
    has_fp8 = any(isinstance(layer, FP8Linear) for _, layer in walk(model))
    return {"xla_gpu_enable_triton_gemm": False} if has_fp8 else None


def _chosen(model: Module, where: Where | None) -> set[int]:
    """The ids of the `Linear` layers to convert. A glob chooses those inside the modules that it names."""
    if callable(where) and not isinstance(where, type):
        accepted = select(model, lambda module, name: isinstance(module, Linear) and where(module, name))
        return {id(layer) for _, layer in accepted}
    roots = [model] if where is None else [module for _, module in select(model, where)]
    chosen = {id(layer) for root in roots for _, layer in walk(root) if isinstance(layer, Linear)}
    if chosen:
        return chosen
    if where is None:
        raise ValueError(f"this {type(model).__name__} has no Linear layer to convert.")
    raise ValueError(f"{where!r} chooses no Linear layer. fn.summary(model) lists the layers.")
