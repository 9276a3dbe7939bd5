"""Muon, and its pairing with an optimizer for the parameters that are not hidden matrices.

optax's version corrects the momentum's bias, iterates in the gradient's dtype and reads a matrix as (in, out).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from funcnn.core.paths import matches
from funcnn.core.precision import product_precision
from funcnn.optim.dealing import map_weights
from funcnn.optim.stored import Form, forms_of, is_optimizer
from funcnn.optim.transform import (
    Groups,
    Leaf,
    Moments,
    Rate,
    Rule,
    check_matches,
    check_range,
    flatten_named,
    transformation,
)

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def _newton_schulz(x: Array, coefficients: Sequence[float], steps: Any, eps: Any) -> Array:
    """Brings the singular values of a batch of bfloat16 matrices near 1. It rounds where PyTorch does."""
    if x.shape[-2] > x.shape[-1]:
        return _newton_schulz(x.mT, coefficients, steps, eps).mT
    a, b, c = coefficients
    half, wide = partial(jnp.asarray, dtype=jnp.bfloat16), partial(jnp.asarray, dtype=jnp.float32)
    product = partial(jnp.einsum, precision=product_precision(x.dtype), preferred_element_type=jnp.float32)

    def iterate(_: Any, x: Array) -> Array:
        gram = half(product("nik,njk->nij", x, x))
        polynomial = half(b * wide(gram) + c * product("nik,nkj->nij", gram, gram))
        return half(a * wide(x) + product("nik,nkj->nij", polynomial, x))

    norm = half(jnp.maximum(jnp.linalg.norm(wide(x), axis=(-2, -1), keepdims=True), eps))
    return lax.fori_loop(0, steps, iterate, x / norm)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Muon(Rule):
    momentum: Any
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum)
        check_range("eps", self.eps)
        if not isinstance(self.ns_steps, Integral | Array):
            raise TypeError(f"expected a whole number for ns_steps, got {self.ns_steps!r}.")
        check_range("ns_steps", self.ns_steps, below=100)
        if not isinstance(self.ns_coefficients, tuple | list) or len(self.ns_coefficients) != 3:
            raise TypeError(f"expected three numbers as ns_coefficients, got {self.ns_coefficients!r}.")
        if self.adjust_lr_fn not in _ADJUSTMENTS:
            raise ValueError(f"expected adjust_lr_fn among {_ADJUSTMENTS}, got {self.adjust_lr_fn!r}.")

    def buffers(self) -> list[str]:
        return ["momentum_buffer"]

    def step(self, steps: Array, lr: Any, leaves: list[Leaf]) -> list[tuple[Array, Moments]]:
        alike: dict[Form, list[Leaf]] = {}
        for leaf in leaves:
            if len(leaf.form.shape) != 2:
                raise ValueError(
                    f"{leaf.name}: Muon takes matrices, got a weight of shape {leaf.form.shape}. Give the other "
                    "parameters an optimizer: fn.optim.muon(..., rest=fn.optim.adamw(3e-4))."
                )
            alike.setdefault(leaf.form, []).append(leaf)
        found = {
            leaf.position: result
            for form, batch in alike.items()
            for leaf, result in zip(batch, self._batch(form, batch, lr), strict=True)
        }
        return [found[leaf.position] for leaf in leaves]

    def _batch(self, form: Form, leaves: list[Leaf], lr: Any) -> list[tuple[Array, Moments]]:
        """The step of leaves of one form, whose matrices are all iterated together."""
        buffers, directions = [], []
        for leaf in leaves:
            buffer = optax.tree.update_moment(leaf.grad, leaf.moments["momentum_buffer"], self.momentum, 1)
            direction = (
                optax.tree.update_moment(leaf.grad, buffer, self.momentum, 1) if self.nesterov else buffer
            )
            buffers.append({"momentum_buffer": buffer})
            directions.append(direction.astype(jnp.bfloat16))
        iterated = partial(
            _newton_schulz, coefficients=self.ns_coefficients, steps=self.ns_steps, eps=self.eps
        )
        rows, columns = form.shape
        like_adamw = self.adjust_lr_fn == "match_rms_adamw"
        scale = (
            0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / max(columns, 1)))
        )
        return [
            (self.shrunk(-lr * scale * direction.astype(leaf.grad.dtype), lr, leaf.param), moments)
            for leaf, direction, moments in zip(
                leaves, map_weights(iterated, directions, form), buffers, strict=True
            )
        ]


def _paired(
    rule: _Muon, groups: Groups | None, rest: optax.GradientTransformation, exclude: Sequence[str]
) -> optax.GradientTransformation:
    """Gives each optimizer the tree without the other's leaves."""
    parts = {"muon": transformation(rule, groups), "rest": optax.with_extra_args_support(rest)}

    def owners(tree: Any, certain: bool) -> list[str]:
        names, leaves, _ = flatten_named(tree)
        for glob in exclude:
            check_matches(f"exclude={glob!r}", glob, names)
        free = [
            None if any(matches(name, glob) for glob in exclude) else leaf
            for name, leaf in zip(names, leaves, strict=True)
        ]
        forms = forms_of(names, free, certain=certain)
        labels = ["muon" if form and len(form.shape) == 2 else "rest" for form in forms]
        for glob in groups if groups and certain else ():
            hits = [index for index, name in enumerate(names) if matches(name, glob)]
            if hits and all(labels[index] == "rest" and leaves[index] is not None for index in hits):
                raise ValueError(
                    f"Muon's group {glob!r} matches only parameters that go to rest=, such as {names[hits[0]]}. "
                    "Give the group to that optimizer."
                )
        return labels

    def share(tree: Any, labels: list[str], part: str) -> Any:
        if tree is None:
            return None
        _, leaves, structure = flatten_named(tree)
        # The groups of `rest` find no path in optax's placeholder. Muon's leaves are not certain until `update`.
        absent = optax.MaskedNode() if part == "rest" else None
        return structure.unflatten(
            [x if label == part else absent for x, label in zip(leaves, labels, strict=True)]
        )

    def init(params: Any) -> dict[str, Any]:
        labels = owners(params, certain=False)
        return {part: opt.init(share(params, labels, part)) for part, opt in parts.items()}

    def update(grads: Any, state: dict[str, Any], params: Any = None, **extra: Any) -> tuple[Any, Any]:
        labels, structure = owners(grads, certain=True), flatten_named(grads)[2]
        # A matrix stays Muon's while it has no gradient.
        held = structure.flatten_up_to(state["muon"].moments["momentum_buffer"])
        labels = [label if buffer is None else "muon" for label, buffer in zip(labels, held, strict=True)]
        found, after = {}, {}
        for part, opt in parts.items():
            own = share(grads, labels, part), state[part], share(params, labels, part)
            updates, after[part] = opt.update(*own, **extra)
            found[part] = structure.flatten_up_to(updates)
        return structure.unflatten([found[label][index] for index, label in enumerate(labels)]), after

    return optax.GradientTransformationExtraArgs(init, update)


def muon(
    lr: Rate = 1e-3,
    weight_decay: Rate = 0.1,
    momentum: Rate = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    groups: Groups | None = None,
    rest: optax.GradientTransformation | None = None,
    exclude: str | Sequence[str] = (),
) -> optax.GradientTransformation:
    """Muon, as `torch.optim.Muon`: it steps along each matrix's momentum, made nearly orthogonal in bfloat16.

    For a model with a `Scan` or experts, or from `parallelize`, give `TrainState.create` the `model`.

    Args:
        lr: The rate: a number or a schedule.
        weight_decay: Each step shrinks a weight by `lr * weight_decay` of itself.
        momentum: The decay of the gradient's average.
        nesterov: Whether to look one step ahead.
        ns_coefficients: The polynomial of the Newton-Schulz iteration.
        eps: The least norm that a matrix is divided by before it.
        ns_steps: How many iterations run.
        adjust_lr_fn: None or `"original"` multiplies a matrix's rate by `max(1, rows / columns) ** 0.5`.
            `"match_rms_adamw"` multiplies it by `0.2 * max(rows, columns) ** 0.5`, so that AdamW's rate suits.
        groups: Overrides of the arguments above by parameter path, as in `sgd`. They do not apply to `rest`.
        rest: The optimizer of the parameters that are not matrices. Without it they raise, as in PyTorch.
            With it the state is a dict of both states, `"muon"` and `"rest"`.
        exclude: Globs of matrices that go to `rest` too: usually the embeddings and the head.
    """
    rule = _Muon(
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
        maximize=False,
    )
    globs = [exclude] if isinstance(exclude, str) else list(exclude)
    if rest is None and not globs:
        return transformation(rule, groups)
    if rest is None or not is_optimizer(rest):
        raise TypeError(
            "expected an optimizer for the parameters that Muon leaves, such as rest=fn.optim.adamw(3e-4), "
            f"got {type(rest).__name__}."
        )
    return _paired(rule, groups, rest, globs)
