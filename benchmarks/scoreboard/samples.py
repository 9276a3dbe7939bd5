"""Runs the samples of one entry of PyTorch's `op_db`, in PyTorch and as an imported module, and compares them."""

import contextlib
import random
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun
from torch.utils import _pytree as pytree

import funcnn as fn
from funcnn.core.checks import first_failure, watching
from funcnn.interop.torch_import.dtypes import jax_dtype, narrowed, to_numpy

# What PyTorch's `test_compare_cpu` allows between two devices, as both `rtol` and `atol`.
TOLERANCE = 1e-3
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Each vector has a free sign, so these are compared as `op_db` prepares them for its own gradient checks.
FREE_SIGNS = {"svd", "linalg.svd", "linalg.eigh", "linalg.eig"}
# PyTorch does not say which of equal values these point to, and integer samples are full of equal values.
FREE_TIES = {"topk", "kthvalue", "mode"}


class Wrong(Exception):
    """The imported module ran, and gave something else than PyTorch."""


@dataclass
class Case:
    """One sample: a module of its tensors, and what PyTorch gives. `fixed` says whether the values can be compared."""

    label: str
    module: torch.nn.Module
    inputs: list
    outputs: list
    cotangents: dict
    gradients: dict
    fixed: bool
    jaxpr: Any = None


def chosen_samples(op, count):
    """A seeded choice: `count` samples in the first dtype that the operator takes, and a quarter as many in int64."""
    supported = op.supported_dtypes("cpu")
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if dtype in supported]
    counts = dict.fromkeys(dtypes[:1], count)
    if torch.int64 in dtypes[1:]:
        counts[torch.int64] = count // 4
    for dtype, most in counts.items():
        torch.manual_seed(0)
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype != torch.int64))
        for index in sorted(random.Random(op.full_name).sample(range(len(samples)), min(most, len(samples)))):
            yield f"{str(dtype).removeprefix('torch.')} sample {index}", samples[index]


def as_module(op, sample):
    """A module that takes every tensor of the sample, and returns results to compare and to differentiate."""
    leaves, outline = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda value: isinstance(value, torch.Size)
    )

    def tensors(result):
        values = [value for value in pytree.tree_leaves(result) if value is not None]
        return [value if isinstance(value, torch.Tensor) else torch.tensor(value) for value in values]

    class Operator(torch.nn.Module):
        def forward(self, *inputs):
            given = iter(inputs)
            first, args, kwargs = outline.unflatten(
                [next(given).clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            )
            result = op(first, *args, **kwargs)
            prepared = tensors(sample.output_process_fn_grad(result))
            if op.name in FREE_TIES and not first.is_floating_point():
                return prepared[:1], []
            return prepared if op.name in FREE_SIGNS else tensors(result), prepared

    return Operator(), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def reference(op, label, sample):
    """Runs PyTorch, on dense copies of the tensors: an array has no strides."""
    module, inputs = as_module(op, sample)
    inputs = [tensor.detach().contiguous().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    before = torch.get_rng_state()
    outputs, prepared = module(*inputs)
    fixed = torch.equal(before, torch.get_rng_state()) and op.name not in UNINITIALISED
    cotangents = {i: torch.randn(t.shape, dtype=t.dtype) for i, t in enumerate(prepared) if t.requires_grad}
    return Case(label, module, inputs, outputs, cotangents, gradients_of(inputs, prepared, cotangents), fixed)


def gradients_of(inputs, prepared, cotangents):
    if not cotangents:
        return {}
    wanted = [i for i, tensor in enumerate(inputs) if tensor.requires_grad]
    found = torch.autograd.grad(
        [prepared[i] for i in cotangents],
        [inputs[i] for i in wanted],
        [cotangent.to(prepared[i].dtype) for i, cotangent in cotangents.items()],
        materialize_grads=True,
    )
    return dict(zip(wanted, found, strict=True))


def in_float64(case):
    """The same case without PyTorch's own rounding."""
    inputs = [tensor.double() if tensor.dtype == torch.float32 else tensor for tensor in case.inputs]
    outputs, prepared = case.module(*inputs)
    return replace(case, outputs=outputs, gradients=gradients_of(inputs, prepared, case.cotangents))


def arguments(case):
    return pytree.tree_map(lambda tensor: narrowed(to_numpy(tensor)), (case.inputs, case.cotangents))


def trace(case):
    """The program that gives whether a check of values failed, the outputs and the gradients."""
    model, params, state = fn.interop.from_torch(case.module)

    def total(varied, inputs, cotangents):
        inputs = [varied.get(i, array) for i, array in enumerate(inputs)]
        with watching() as failures:
            outputs, prepared = model.apply(params, *inputs, state=state, rng=jax.random.key(0))
        products = [jnp.sum(prepared[i] * cotangent.conj()).real for i, cotangent in cotangents.items()]
        return sum(products, 0.0), (jnp.any(jnp.array(failures)), outputs)

    def program(inputs, cotangents):
        varied = {i: inputs[i] for i in case.gradients}
        gradients, outputs = jax.grad(total, has_aux=True)(varied, inputs, cotangents)
        # Of a complex input, JAX's gradient is the conjugate of PyTorch's.
        return outputs, [gradient.conj() for gradient in gradients.values()]

    return jax.make_jaxpr(program)(*arguments(case))


def distance(case, results):
    """The least tolerance under which the results equal PyTorch's. Raises `Wrong` if it is too large."""
    expected = {f"output {i}": tensor for i, tensor in enumerate(case.outputs)}
    expected |= {f"the gradient of input {i}": tensor for i, tensor in case.gradients.items()}
    if len(results) != len(expected):
        raise Wrong(f"{len(results)} results in place of {len(expected)}")
    worst = 0.0
    for (name, tensor), result in zip(expected.items(), results, strict=True):
        wanted, got = to_numpy(tensor.to_dense().clone()), np.asarray(result)
        if (got.shape, got.dtype) != (wanted.shape, jax_dtype(tensor.dtype)):
            raise Wrong(f"{name} is {got.dtype}{list(got.shape)}, and not {wanted.dtype}{list(wanted.shape)}")
        if not case.fixed:
            continue
        exact = wanted.dtype.kind in "biu"
        if wanted.dtype == np.int64:
            wide, narrow = np.iinfo(np.int64), np.iinfo(np.int32)
            wanted = np.select([wanted == wide.min, wanted == wide.max], [narrow.min, narrow.max], wanted)
        wanted, got = (wanted if exact else narrowed(wanted)).astype(complex), got.astype(complex)
        same = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        gaps = np.where(same, 0, np.inf if exact else np.abs(got - wanted) / (1 + np.abs(wanted)))
        if not (gaps <= TOLERANCE).all():
            ours, theirs = (np.real_if_close(x.flat[gaps.argmax()]).item() for x in (got, wanted))
            raise Wrong(f"{name} has {ours:.6g} where PyTorch has {theirs:.6g}")
        worst = max(worst, float(gaps.max(initial=0)))
    return worst


@contextlib.contextmanager
def unseeded():
    """`op_db` seeds the generator around random operators, which would hide that they draw from it."""
    with (
        mock.patch("torch.testing._utils.freeze_rng_state", contextlib.nullcontext),
        mock.patch("torch.manual_seed"),
    ):
        yield


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def explained(case):
    """The error that a training step would raise for a failed check of values."""
    model, params, state = fn.interop.from_torch(case.module)
    run = first_failure(lambda inputs: model.apply(params, *inputs, state=state, rng=jax.random.key(0)))
    return f"when it runs, {first_line(run(arguments(case)[0]))}"


def score(op, count):
    """What became of an operator's samples: how many were `right` or `unfixed`, and why others failed."""
    record = {"name": op.full_name, "right": 0, "unfixed": 0, "refused": [], "wrong": [], "distance": 0.0}
    cases = []
    for label, sample in list(chosen_samples(op, count)):
        with unseeded():
            try:
                case = reference(op, label, sample)
                arguments(case)
            except (RuntimeError, AssertionError, TypeError):
                continue  # PyTorch cannot run it on a CPU, or it has a sparse tensor.
            try:
                case.jaxpr = trace(case)
                cases.append(case)
            except Exception as error:
                record["refused"].append(f"{label}: {first_line(error)}")

    def together(given):
        return [jaxpr_as_fun(c.jaxpr)(*jax.tree.leaves(args)) for c, args in zip(cases, given, strict=True)]

    outcomes = jax.jit(together)([arguments(case) for case in cases])
    for case, (failed, *results) in zip(cases, outcomes, strict=True):
        if failed:
            record["refused"].append(f"{case.label}: {explained(case)}")
            continue
        try:
            record["distance"] = max(record["distance"], distance(case, results))
            record["right" if case.fixed else "unfixed"] += 1
        except Wrong as error:
            try:
                record["distance"] = max(record["distance"], distance(in_float64(case), results))
                record["right"] += 1
                record["rounded"] = True
            except (Wrong, RuntimeError):
                record["wrong"].append(f"{case.label}: {error}")
    return record
