"""`batches`: what any loader gives, as arrays on the devices, read ahead."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from funcnn.core.batch import as_arrays, is_tensor
from funcnn.data import positions
from funcnn.data.reader import Reader
from funcnn.sharding import Plan

_FIELDS = {"epoch", "taken", "loader", "checksum", "first_draws", "draws"}
_END = object()


def batches(loader: Iterable[Any], plan: Plan | None = None, prefetch: int = 2) -> "Batches":
    """Wraps a PyTorch `DataLoader`, a Grain pipeline or any other iterable of batches.

    Each `for` is one pass over the loader. It gives JAX arrays for the tensors, arrays and lists of numbers.

    Args:
        loader: The batches. With several processes, each has a loader of its own rows, as for `Plan.shard_batch`.
        plan: Its `shard_batch` places each batch. Without one, batches go to the default device.
        prefetch: How many batches a thread reads and places ahead. A loader or iterator that has a `state_dict` or
            a `get_state` is never read ahead, so that those stay right.
    """
    return Batches(loader, plan, prefetch)


def check_loader(loader: Any) -> None:
    """Raises unless `loader` can be a series of batches."""
    is_batch = isinstance(loader, Mapping | np.ndarray | jax.Array | str) or is_tensor(loader)
    if is_batch or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(
            f"expected an iterable of batches, such as a DataLoader, got {type(loader).__name__}. "
            "For one batch, pass [batch]."
        )


class _Item(NamedTuple):
    """A batch on the host, the same on the devices if it is there yet, and the iterator's position after it."""

    host: Any
    placed: Any
    position: Any


class _Pass:
    """One iterator of the loader, and how far the user has got in it."""

    def __init__(self, loader: Any, place: Callable[[Any], Any] | None, depth: int, state: Any) -> None:
        generators, own = positions.generators(loader), positions.accessors(loader)
        if state:
            _set_draws(generators, state["first_draws"])
        self.first_draws = [each.get_state() for each in generators]
        iterator = iter(loader)
        get, put = (own is None and positions.accessors(iterator)) or (lambda: None, None)
        self.taken, self.last = state["taken"] if state else 0, _Item(None, None, None)
        if state and put and state["loader"] is not None:
            put(state["loader"])
        elif self.taken and own is None:
            self.last = _Item(_skip(iterator, self.taken, state["checksum"]), None, None)
        self.last = self.last._replace(position=copy.deepcopy(get()))
        context, has_ended = _context(), False

        def read() -> _Item | None:
            nonlocal has_ended
            # An iterator may start again when it is asked after its end.
            batch = _END if has_ended else next(iterator, _END)
            if has_ended := batch is _END:
                return None
            with context():
                host = as_arrays(batch)
                return _Item(host, place and place(host), copy.deepcopy(get()))

        self.reader = Reader(read, 0 if positions.is_visible(loader) else depth)


class Batches:
    """What `batches` returns. It has the loader's `len`, if that has one.

    Attributes:
        epoch: How many passes have run to their end.
    """

    def __init__(self, loader: Iterable[Any], plan: Plan | None = None, prefetch: int = 2) -> None:
        check_loader(loader)
        if not isinstance(plan, Plan | None):
            raise TypeError(f"expected a fn.sharding.Plan or None for plan, got {type(plan).__name__}.")
        if not isinstance(prefetch, int) or prefetch < 0:
            raise ValueError(f"prefetch must be a whole number of 0 or more, got {prefetch!r}.")
        self._loader: Any = loader
        self._plan: Plan | None = plan
        self._prefetch: int = prefetch
        self.epoch: int = 0
        self._pass: _Pass | None = None
        self._restored: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # Placing a batch can make processes wait for each other, which all must do in the order of their steps.
        is_local = self._plan is None or not self._plan.mesh.is_multi_process
        current, state = self._pass, self._restored
        # An iterator goes on after a `break`, with the batches that were read ahead.
        if current is None or not isinstance(self._loader, Iterator):
            if current is not None:
                current.reader.wait()
            current = _Pass(self._loader, _placer(self._plan) if is_local else None, self._prefetch, state)
        self._pass, self._restored = current, None
        current.reader.start()
        try:
            if state and state["taken"]:
                # The program may have drawn numbers of its own since the pass began, as another loader does.
                current.reader.wait()
                _set_draws(positions.generators(self._loader), state["draws"])
            while (item := current.reader.take()) is not None:
                batch = item.placed if is_local else _placer(self._plan)(item.host)
                self._pass, current.last = current, item._replace(placed=None)
                current.taken += 1
                yield batch
        finally:
            current.reader.stop()
            if not isinstance(self._loader, Iterator):
                current.reader.release()
        self._pass = None
        self.epoch += 1

    def _fn_apart(self) -> "Batches":
        """The same batches, for a pass that leaves this one's position as it is."""
        if isinstance(self._loader, Iterator):
            return self
        if self._pass is not None:
            self._pass.reader.wait()  # The passes share a loader's generators and its persistent workers.
        return Batches(self._loader, self._plan, self._prefetch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as JSON data for `Manager.save(extra=)`."""
        if self._restored is not None:
            return positions.encoded(self._restored)
        current, own = self._pass, positions.accessors(self._loader)
        generators = positions.generators(self._loader)
        if current is not None and generators:
            current.reader.wait()
        last = current.last if current else _Item(None, None, None)
        position = own[0]() if own else last.position
        draws = [each.get_state() for each in generators]
        state = {
            "epoch": self.epoch,
            "taken": current.taken if current else 0,
            "loader": position,
            "checksum": positions.checksum(last.host) if position is None else None,
            "first_draws": current.first_draws if current else draws,
            "draws": draws,
        }
        return positions.encoded(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a `state_dict`, and sets `epoch`.

        A loader that has no position of its own is read again up to there. If it then gives another batch than it
        did before, that pass raises. A `DataLoader` first gets back PyTorch's random state.
        """
        is_ours = isinstance(state, Mapping) and list(state) == ["dict"]
        restored = positions.decoded(dict(state)) if is_ours else {}
        if restored.keys() != _FIELDS:
            raise ValueError(f"expected what state_dict() of fn.data.batches returned, got {state!r:.80}.")
        if self._pass is not None:
            self._pass.reader.wait()
        if own := positions.accessors(self._loader):
            if restored["loader"] is None:
                raise ValueError(
                    "this state is that of another kind of loader, which had no position of its own."
                )
            own[1](restored["loader"])
        self.epoch, self._pass, self._restored = restored["epoch"], None, restored


def _placer(plan: Plan | None) -> Callable[[Any], Any]:
    if plan is not None:
        return plan._fn_place_batch
    return lambda batch: jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, batch)


def _context() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """JAX's settings in this thread that decide an array's dtype and place, for another thread."""
    x64, device, mesh = jax.enable_x64.value, jax.default_device.value, jax.sharding.get_mesh()

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with jax.enable_x64(x64), jax.default_device(device), jax.set_mesh(None if mesh.empty else mesh):
            yield

    return context


def _set_draws(generators: list[Any], states: list[Any]) -> None:
    if len(generators) != len(states):
        raise ValueError(
            f"this state is that of another kind of loader: it has {len(states)} random generators, "
            f"and this loader {len(generators)}."
        )
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


def _skip(iterator: Iterator[Any], count: int, checksum: int | None) -> Any:
    """Reads `count` batches again, and returns the last."""
    for _ in range(count):
        if (batch := next(iterator, _END)) is _END:
            break
    last = None if batch is _END else as_arrays(batch)
    if batch is _END or positions.checksum(last) != checksum:
        found = (
            f"it has fewer than {count} batches" if batch is _END else f"its batch {count} has other values"
        )
        raise ValueError(
            f"the loader does not repeat the pass that was saved: {found}. Seed its order and its augmentations by "
            "the epoch, or leave out load_state_dict to start the pass again."
        )
    return last
