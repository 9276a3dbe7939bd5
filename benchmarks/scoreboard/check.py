"""Compares an imported module with PyTorch: outputs, gradients under random cotangents, and buffers."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import torch

import funcnn as fn
from funcnn.core.paths import flatten


class Mismatch(AssertionError):
    """The imported model ran, and gave other values than PyTorch."""


def leaves(value, prefix="output"):
    """The tensors or arrays in a result, by name."""
    if isinstance(value, torch.Tensor | jax.Array):
        return {prefix: value}
    if isinstance(value, list | tuple):
        items = zip(getattr(value, "__match_args__", range(len(value))), value, strict=True)
    elif hasattr(value, "items"):
        items = value.items()
    else:
        items = () if isinstance(value, type) else getattr(value, "__dict__", {}).items()
    return {name: leaf for key, item in items for name, leaf in leaves(item, f"{prefix}.{key}").items()}


def arrays(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: jnp.asarray(t.detach().numpy()), tree)


def expected(module, args, kwargs):
    """PyTorch's outputs, the cotangents, and its gradients and buffers by name."""
    args, kwargs = copy.deepcopy((args, kwargs))
    outputs = leaves(module(*args, **kwargs))
    draw = torch.Generator().manual_seed(1)
    cotangents = {
        k: torch.randn(t.shape, generator=draw) for k, t in outputs.items() if t.is_floating_point()
    }
    total = sum((outputs[name] * cotangent).sum() for name, cotangent in cotangents.items())
    if getattr(total, "requires_grad", False):
        total.backward()
    gradients = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in module.named_parameters()}
    return outputs, cotangents, gradients, dict(module.named_buffers())


def check(module, *args, rewrite=None, jit=jax.jit, tolerance=1e-4, reference=None, **kwargs):
    """Raises `Mismatch` unless the imported module computes what `module` does, in the mode that it is in."""
    model, params, state = fn.interop.from_torch(module)
    model = rewrite(model) if rewrite else model
    outputs, cotangents, gradients, buffers = reference or expected(copy.deepcopy(module), args, kwargs)

    def total(params, state, args, kwargs, cotangents):
        out, state = model.apply_with_state(
            params, state, *args, train=module.training, rng=jax.random.key(0), **kwargs
        )
        out = leaves(out)
        if shapes(out) != shapes(outputs):
            raise Mismatch(f"the outputs differ in {sorted(shapes(out).items() ^ shapes(outputs).items())}")
        return sum((out[name] * cotangent).sum() for name, cotangent in cotangents.items()) + 0.0, (
            out,
            state,
        )

    step = jit(jax.grad(total, has_aux=True, allow_int=True))
    grads, (out, new_state) = step(params, state, *arrays((args, kwargs, cotangents)))
    close(out, outputs, tolerance, "")
    # A buffer that is not saved and changes its shape is a cache, which the model does not keep.
    saved, before = module.state_dict(), dict(module.named_buffers())
    buffers = {k: t for k, t in buffers.items() if k in saved or (k in before and t.shape == before[k].shape)}
    close(flatten(new_state), buffers, tolerance, "the buffer ")
    close_gradients(flatten(grads), gradients, 10 * tolerance)
    return model, params, state


def close_gradients(ours, theirs, tolerance):
    floats = {name: gradient for name, gradient in theirs.items() if gradient.is_floating_point()}
    # A gradient that is zero in theory is rounding noise, of a size that the others set.
    noise = 1e-2 * max((float(gradient.norm()) for gradient in floats.values()), default=0)
    close(ours, floats, tolerance, "the gradient of ", noise)


def shapes(values):
    return {name: tuple(value.shape) for name, value in values.items()}


def close(ours, theirs, tolerance, label, floor=1e-3):
    for name, tensor in theirs.items():
        wanted, got = tensor.detach().numpy() * 1.0, np.asarray(ours[name]) * 1.0
        finite = np.isfinite(wanted)
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            raise Mismatch(f"{label}{name} is finite elsewhere than in PyTorch")
        wanted, got = (values[finite].astype(complex) for values in (wanted, got))
        distance = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), floor, 1e-30)
        if not distance <= tolerance:
            raise Mismatch(f"{label}{name} is off by {distance:.2g}")
