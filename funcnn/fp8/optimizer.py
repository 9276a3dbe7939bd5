"""AdamW with three bytes of state a parameter."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from funcnn import optim
from funcnn.fp8.arithmetic import seed_for
from funcnn.fp8.tensor import ScalingTensor, check_dtype, dequantize, encode, is_scaled, resolution
from funcnn.optim import OptimizerState
from funcnn.optim.transform import KNOWS_FORMS, Groups, Rate, zeros_like


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[Rate, Rate] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    groups: Groups | None = None,
    exp_avg_dtype: DTypeLike = jnp.float8_e4m3fn,
    exp_avg_sq_dtype: DTypeLike = jnp.float16,
) -> optax.GradientTransformation:
    """`fn.optim.adamw` whose moments are `ScalingTensor`s. It computes in float32.

    Parameters and gradients may be `ScalingTensor`s or arrays. The updates are arrays, for
    `fn.fp8.apply_updates`. Moments are rounded stochastically: to the nearest float16, a decay by 0.999
    would often change nothing.

    Args:
        lr: The rate: a number or a schedule.
        betas: The decay of the averages of the gradient and of its square.
        eps: Added to the root of the second average.
        weight_decay: Each step shrinks a weight by `lr * weight_decay` of itself.
        amsgrad: Whether to divide by the largest second average so far.
        maximize: Whether to climb the gradient.
        groups: Overrides of the arguments above by parameter path, as in `fn.optim.sgd`.
        exp_avg_dtype: The dtype of the gradient's average: any that `quantize` takes.
        exp_avg_sq_dtype: The dtype of its square's average.
    """
    exact = optim.adamw(lr, betas, eps, weight_decay, amsgrad, maximize=maximize, groups=groups)
    mean_dtype = check_dtype("exp_avg_dtype", exp_avg_dtype)
    square_dtype = check_dtype("exp_avg_sq_dtype", exp_avg_sq_dtype)
    # A mean that was rounded up, over a square that is smaller or has underflowed, would make a huge step.
    least_square = max(resolution(mean_dtype) ** 2, resolution(square_dtype))

    def init(params: Any) -> OptimizerState:
        def zeros(path: Any, param: Any, moment: Any) -> ScalingTensor | None:
            if moment is None:
                return None
            dtype = mean_dtype if path[0].key == "exp_avg" else square_dtype
            value = zeros_like(param.value if is_scaled(param) else param, dtype)
            # The layers of a Scan can have gradients of very different sizes, so each gets a scale.
            return ScalingTensor(value, jnp.ones(value.shape[:1] if value.ndim > 2 else (), jnp.float32))

        # The float32 moments are never allocated.
        state = jax.eval_shape(exact.init, params)
        wanted = state.moments
        moments = jax.tree.map_with_path(zeros, dict.fromkeys(wanted, params), wanted, is_leaf=is_scaled)
        return jax.tree.map(jnp.zeros_like, state._replace(moments={}))._replace(moments=moments)

    @jax.named_scope(KNOWS_FORMS)
    def update(
        grads: Any, state: OptimizerState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        def store(path: Any, old: ScalingTensor, new: Any) -> ScalingTensor:
            if not is_scaled(old):
                raise TypeError(
                    "expected the state of fp8.adamw, got one with plain moments. Create it with this "
                    "optimizer, or convert each moment with fp8.quantize."
                )
            floor = 0.0 if path[0].key == "exp_avg" else least_square
            return encode(new, old.dtype, old.scale.ndim, seed_for(path, state.step), floor)

        updates, after = exact.update(grads, dequantize(state), params, **extra)
        moments = jax.tree.map_with_path(store, state.moments, after.moments, is_leaf=is_scaled)
        return updates, after._replace(moments=moments)

    return optax.GradientTransformationExtraArgs(init, update)
