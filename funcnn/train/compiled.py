"""Compiling a step for the placement of a run, and calling it at little cost."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from funcnn.core import Module
from funcnn.core.batch import as_arrays
from funcnn.core.explicit import auto, auto_context, explicit_mesh, on_auto_axes, retyped, to_auto, typed_like
from funcnn.core.placement import check_alive, is_staging
from funcnn.fp8.linear import compiler_options
from funcnn.train import placement
from funcnn.train.faults import Faults
from funcnn.train.objective import Metrics
from funcnn.train.state import TrainState
from funcnn.train.uneven import keeping_rows_split


class Step:
    """A jitted training step that returns each leaf of the run where it found it."""

    def __init__(
        self, model: Module, step: Callable[..., tuple[TrainState, Metrics]], faults: Faults
    ) -> None:
        self._model, self._step, self._faults = model, step, faults
        self._options = compiler_options(model)
        self._programs: dict[Any, Any] = {}
        self._last: tuple[object, Any, Any] = (None, None, None)

    def __call__(self, run: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        batch = as_arrays(batch)
        known, program, before = self._last
        where = list(map(placement.sharding_of, jax.tree.leaves(batch)))
        # Reading every leaf's placement would cost a small model a good part of its step. So a returned run carries
        # a mark, which steps pass on to each other for as long as none moves an array.
        mark = vars(run).pop("_fn_mark", None) if isinstance(run, TrainState) else None
        if mark is None or mark is not known or where != before:
            program, settled = self._prepare(run, batch)
            if mark is None or not all(map(operator.is_, *map(jax.tree.leaves, (run, settled)))):
                mark = object()
            run = _unshared(settled)
        self._faults.report(run)
        run, metrics = program(run, batch)
        self._faults.note(metrics, batch)
        vars(run)["_fn_mark"], self._last = mark, (mark, program, where)
        return run, metrics

    def trace(self, run: TrainState, batch: Any) -> Any:
        """The traced step. The run and the batch may be abstract."""
        batch = as_arrays(batch)
        program, run = self._prepare(run, batch)
        return program.trace(run, batch)

    def lower(self, run: TrainState, batch: Any) -> Any:
        """The lowered step. The run and the batch may be abstract."""
        return self.trace(run, batch).lower()

    def _prepare(self, run: TrainState, batch: Any) -> tuple[Any, TrainState]:
        check_run(run)
        everywhere = placement.home((run, batch))
        run = placement.settle(run, everywhere)
        on_mesh = isinstance(everywhere, NamedSharding)
        places = (
            jax.tree.map(lambda leaf: placement.sharding_of(leaf) or everywhere, run) if on_mesh else None
        )
        split = placement.split_of(self._model, run.params, batch)
        # JAX takes options only for the outermost program.
        options = None if self._options is None or _is_nested(run, batch) else self._options
        key = (jax.tree.structure(run), tuple(jax.tree.leaves(places)), split, options is None)
        if key not in self._programs:
            step = functools.partial(self._on_auto_axes, places and places.params, split)
            out_shardings = (places, everywhere) if on_mesh else None
            self._programs[key] = jax.jit(
                step, donate_argnums=0, out_shardings=out_shardings, compiler_options=options
            )
        return self._programs[key], run

    def _on_auto_axes(
        self, places: Any, split: Any, run: TrainState, batch: Any
    ) -> tuple[TrainState, Metrics]:
        if (mesh := explicit_mesh((run, batch))) is None:
            return self._step(places, split, run, batch)
        inputs = to_auto((run, batch), mesh)
        with auto_context(mesh):
            after, metrics = self._step(
                jax.tree.map(lambda at: at.update(mesh=auto(at.mesh)), places), split, *inputs
            )
        return typed_like(after, run), jax.tree.map(lambda leaf: retyped(leaf, mesh), metrics)


class Evaluation:
    """A jitted evaluation step."""

    def __init__(self, model: Module, evaluate: Callable[..., Metrics], faults: Faults) -> None:
        self._model, self._evaluate, self._faults = model, evaluate, faults
        self._compiled = functools.cache(self._compile)

    def __call__(self, run: TrainState, batch: Any) -> Metrics:
        batch = as_arrays(batch)
        program = self.program(run, batch)
        self._faults.report(run)
        metrics = program(run, batch)
        self._faults.note(metrics, batch)
        return metrics

    def trace(self, run: TrainState, batch: Any) -> Any:
        """The traced step. The run and the batch may be abstract."""
        batch = as_arrays(batch)
        return self.program(run, batch).trace(run, batch)

    def lower(self, run: TrainState, batch: Any) -> Any:
        """The lowered step. The run and the batch may be abstract."""
        return self.trace(run, batch).lower()

    def program(self, run: TrainState, batch: Any, through: Any = operator.call, results: Any = None) -> Any:
        """The jitted `through(step, run, batch)` for arrays placed as these are. `results` places its results."""
        if not isinstance(run, TrainState):
            check_run(run)
        return self._compiled(placement.split_of(self._model, run.params, batch), through, results)

    def _compile(self, split: Any, through: Any, results: Any) -> Any:
        def evaluate(run: TrainState, batch: Any) -> Any:
            step = functools.partial(self._evaluate, split)
            return keeping_rows_split(functools.partial(through, step, run, batch), split, batch)

        return jax.jit(on_auto_axes(evaluate), out_shardings=results)


def _unshared(run: TrainState) -> TrainState:
    """`run` with a copy of each array that it holds a second time, as when `ema` became its `params`."""
    leaves, structure = jax.tree.flatten(run)
    last = {id(leaf): index for index, leaf in enumerate(leaves)}
    own = [x.copy() if last[id(x)] != i and isinstance(x, jax.Array) else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, own)


def _is_nested(*trees: Any) -> bool:
    return is_staging() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_run(run: TrainState) -> None:
    """Raises unless `run` is a `TrainState` that no step has used up."""
    if not isinstance(run, TrainState):
        raise TypeError(f"expected a TrainState from TrainState.create, got {type(run).__name__}.")
    check_alive(run, "the run")
