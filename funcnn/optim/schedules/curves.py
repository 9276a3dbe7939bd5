"""The arithmetic of schedules, in JAX for a JAX step and otherwise in NumPy's float64.

Float32 cannot tell large steps apart, nor hold a factor near 1, nor `1 + cos` near its zero. So steps are subtracted
as integers, a power goes by the logarithm, and a curve is measured from the end that it is near.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Curve = Callable[[Any], Any]

LAST_STEP = 2**31 - 1


def library(step: Any) -> Any:
    """The module that computes with `step`."""
    return jnp if isinstance(step, jax.Array) else np


def exact(count: float) -> float:
    """A number of steps as an int, if int32 holds it."""
    return int(count) if abs(count) <= LAST_STEP and count == int(count) else float(count)


def since(step: Any, origin: float) -> Any:
    """`step - origin`, as a float."""
    whole = math.floor(origin) if abs(origin) <= LAST_STEP else 0
    return (step - whole).astype(float) - float(origin - whole)


def wrapped(step: Any, period: float, origin: float = 0) -> Any:
    """`step % period - origin`. A period such as 7.3 is counted in tenths, so that its rounding does not add up."""
    parts, unit = Fraction(period).limit_denominator(1000).as_integer_ratio()
    if parts * unit > LAST_STEP or not math.isclose(parts / unit, period, rel_tol=1e-14):
        return since(step % float(period), origin) if period <= LAST_STEP else since(step, origin)
    return since(step % parts * unit % parts, origin * unit) / unit


def power(base: float, exponent: Any) -> Any:
    """`base ** exponent`."""
    if base == 0:
        return (exponent == 0).astype(float)
    return library(exponent).exp(exponent.astype(float) * math.log(base))


def eased(share: Any) -> Any:
    """Half a cosine wave, from 0 at a `share` of 0 to 1 at 1 and -1."""
    return library(share).sin(math.pi / 2 * share) ** 2


def ramp(step: Any, first: float, last: float, start: Any, end: Any, cosine: bool = False) -> Any:
    """Goes from `start` at step `first` to `end` at step `last`, and is level outside them."""
    xp = library(step)
    if last <= first:
        return xp.where(step < first, start, end)
    done, left = (
        xp.clip(gap / float(last - first), 0, 1) for gap in (since(step, first), -since(step, last))
    )
    return start * eased(left) + end * eased(done) if cosine else start * left + end * done


def table(values: Any) -> Curve:
    """The curve with these values at its first steps, and the last of them from then on."""

    def look_up(step: Any) -> Any:
        xp = library(step)
        return xp.take(xp.asarray(values, float), step.astype(int), mode="clip")

    return look_up


def elementwise(function: Curve) -> Curve:
    """A user's function of one number. It gets Python's numbers from NumPy, and floats from JAX: they cannot wrap."""

    def curve(step: Any) -> Any:
        if library(step) is np:
            return np.vectorize(function, otypes=[float])(step)
        return jnp.vectorize(lambda one: jnp.asarray(function(one), float))(step.astype(float))

    return curve


def compilable(curve: Curve, name: str, total_steps: int | None) -> Curve:
    """A curve that calls the user's function `name`: its table if the run has a length, and else itself."""
    if total_steps is not None:
        return table(curve(np.arange(total_steps)))
    try:
        jax.eval_shape(curve, np.int32(0))
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be traced, as when it uses `if`, `max` or `math` on its argument. Pass total_steps=, "
            "and it is called in Python for each step beforehand. Or write it with jnp.where and jax.numpy."
        ) from error
    return curve
