"""Training state that survives a crash."""

import contextlib
import functools
import logging
import math
import operator
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, Self

import jax
import numpy as np

from funcnn.checkpoint.background import (
    finish_saves,
    in_background,
    raise_failure,
    raise_failures,
    start_save,
)
from funcnn.checkpoint.bucket_client import BucketError
from funcnn.checkpoint.files import Address, CheckpointError, listed, locate, new_token
from funcnn.checkpoint.folder import locked
from funcnn.checkpoint.manifest import MANIFEST, NewerFormatError, as_json, read_manifest
from funcnn.checkpoint.processes import gather, together
from funcnn.checkpoint.reforming import record_forms
from funcnn.checkpoint.retention import expired, ranked
from funcnn.checkpoint.snapshot import Snapshot, show, unshared_sums
from funcnn.checkpoint.step_folder import (
    Attempt,
    check_replaceable,
    delete_step,
    find_steps,
    fingerprint,
    is_newer,
    open_attempt,
    step_folder,
)
from funcnn.checkpoint.stored_step import StoredStep
from funcnn.core import Module
from funcnn.core.paths import listing

_FINE, _DAMAGED, _FAILED = range(3)


def _count(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None
    if not least <= number < 1 << 63:
        raise ValueError(f"{name} must be at least {least} and fit 64 bits, got {number}")
    return number


def _check_copies_agree(tree: Any) -> None:
    sums = unshared_sums(tree)
    if np.ptp(gather(len(sums))):
        raise ValueError("all processes must save trees of the same structure.")
    differing = np.ptp(gather(0, *sums.values()), axis=0)[1:]
    if names := [show(path) for path, spread in zip(sums, differing, strict=True) if spread]:
        raise ValueError(
            f"the processes hold different values for {listing(names, 3)}, and a step has room for one. "
            "Put them in `extra`, which each process gets back, or in an array that is sharded over all."
        )


class Manager:
    """Saves any pytree under a step number, in the background, and restores it onto any devices.

    With several processes, all of them call `save` and `restore`, on a folder that they share. Managers
    that share a folder save in turn.

    Args:
        folder: Where the steps live: a path, or an `s3://` or `gs://` URL. It is created by the first save.
        keep: How many of the newest steps to keep. By default nothing is deleted.
        keep_best: How many steps `keep` spares besides, for having the best `metric`.
        mode: Whether the best metric is the lowest or the highest. By default as the folder's steps were
            saved, else the lowest.
        timeout: How many seconds a process waits for the others to finish writing a step.
        model: Tells how tensor-parallel leaves are stored, so that such a run resumes as a plain one, and the reverse.
    """

    def __init__(
        self,
        folder: Address,
        keep: int | None = None,
        *,
        keep_best: int = 1,
        mode: Literal["min", "max"] | None = None,
        timeout: float = 600.0,
        model: Module | None = None,
    ) -> None:
        if mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive, got {timeout}")
        self.folder = locate(folder)
        if not self.folder.is_dir():  # This raises if a bucket is missing.
            with contextlib.suppress(BucketError):  # Rights to a prefix do not cover an object of its name.
                if self.folder.is_file():
                    raise NotADirectoryError(f"a Manager needs a folder, but {self.folder} is a file.")
        self._keep = None if keep is None else _count(keep, "keep", 1)
        self._keep_best = _count(keep_best, "keep_best", 0)
        self._mode, self._timeout, self._model = mode, timeout, model
        self._saving: Future[None] | None = None
        self._saved: set[int] = set()
        self._has_restored = False
        # What reading or writing all of a step showed: its files' fingerprint, and its damage if any.
        self._verdicts: dict[int, tuple[Any, str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def wait(self) -> None:
        """Returns when the last save is durable, or raises its error. Every other method calls it first."""
        finish_saves(self.folder)
        if self._saving is not None:
            saving, self._saving = self._saving, None
            raise_failure(saving)

    def save(self, step: int, tree: Any, extra: Any = None, *, metric: float | None = None) -> None:
        """Starts to save `tree`, and returns once the next step may donate or change its arrays.

        Args:
            step: Its number. A step that exists is replaced atomically, but one behind the newest only if
                this Manager saved it, or has restored any.
            tree: A pytree of JAX and numpy arrays, random keys, Python scalars, strings and None.
            extra: JSON data that `extra()` returns, such as the position in the data. Each process has its own.
            metric: What `keep_best` and `best_step` compare. A step with none, or NaN, is never the best.
        """
        token, root = new_token(), self.folder
        with contextlib.ExitStack() as stack:
            with together("saving"):
                self.wait()
                raise_failures(self.folder)
                step = _count(step, "step", 0)
                score = None if metric is None or not math.isfinite(metric) else float(metric)
                fields = {"extra": as_json(extra), "metric": score, "mode": self._mode}
                snapshot = Snapshot.take(tree)
                record_forms(self._model, snapshot.leaves)
                if jax.process_index() == 0:
                    root = stack.enter_context(locked(root))
                    check_replaceable(step_folder(root, step))
                    self._check_behind(step)
                    open_attempt(root, token)
            agreed = gather(step, int(token[:8], 16), int(token[8:], 16))
            if (agreed[:, 0] != step).any():
                raise ValueError(
                    f"all processes must save the same step, but they passed {agreed[:, 0].tolist()}"
                )
            if jax.process_count() > 1:
                _check_copies_agree(tree)
            token = f"{agreed[0, 1]:08x}{agreed[0, 2]:08x}"
            attempt = Attempt(root, step, token, jax.process_index(), jax.process_count(), self._timeout)
            checksums = in_background(snapshot.checksums)
            write = functools.partial(self._write, stack.pop_all(), attempt, snapshot, checksums, fields)
            self._saving = start_save(self.folder, write)
            self._saved.add(step)

    def _check_behind(self, step: int) -> None:
        later = [other for other in find_steps(self.folder) if other > step and self._manifest(other)]
        if later and not self._has_restored and step not in self._saved and self._manifest(step):
            raise FileExistsError(
                f"saving would replace step {step} of a run that has reached step {later[-1]} in {self.folder}. "
                "Restore one of its steps with this Manager first, or delete them, or use another folder."
            )
        if later:
            warnings.warn(
                f"saving step {step}, but {self.folder} already has step {later[-1]}, which `restore` "
                "will prefer. Delete the later steps, or use another folder.",
                stacklevel=3,
            )

    def _write(
        self,
        lock: contextlib.ExitStack,
        attempt: Attempt,
        snapshot: Snapshot,
        checksums: Future[Any],
        fields: dict[str, Any],
    ) -> None:
        try:
            with lock:
                self._attempt(attempt, snapshot, checksums, fields)
                self._verdicts[attempt.step] = fingerprint(attempt.target), None
                if attempt.process == 0 and self._keep is not None:
                    self._prune(attempt, self._keep)
        except Exception as error:
            error.add_note(f"Step {attempt.step} was being saved to {self.folder} in the background.")
            # The program may end without another call.
            logging.getLogger("funcnn").error("saving %s failed: %s", attempt.target, error)
            raise

    def _attempt(
        self, attempt: Attempt, snapshot: Snapshot, checksums: Future[Any], fields: dict[str, Any]
    ) -> None:
        try:
            attempt.begin()
            if attempt.process == 0 and self._mode is None and fields["metric"] is not None:
                # The step that recorded the mode may be deleted, so each one passes it on.
                fields["mode"] = self._inherited_mode()
            file = snapshot.write(attempt.shard_file)
            report = snapshot.report(attempt.shard_file, file, checksums.result())
            snapshot.arrays.clear()
            attempt.finish(report, snapshot.leaves, fields)
        except Exception:
            attempt.abandon()
            raise

    def _known_damage(self, step: int) -> tuple[bool, str | None]:
        """Whether all of the step has been checked since its files last changed, and what was wrong."""
        seen, damage = self._verdicts.get(step, (None, None))
        return (True, damage) if seen == fingerprint(step_folder(self.folder, step)) else (False, None)

    def _manifest(self, step: int) -> dict[str, Any] | None:
        """The manifest of a step that shows no damage without reading its arrays."""
        folder = step_folder(self.folder, step)
        checked, damage = self._known_damage(step)
        try:
            if checked:
                return None if damage else read_manifest(folder / MANIFEST)
            return StoredStep(folder).manifest
        except (CheckpointError, FileNotFoundError):  # Another process may be deleting it.
            return None

    def _inherited_mode(self) -> str | None:
        """The mode of the newest step that has a metric."""
        manifests = map(self._manifest, reversed(find_steps(self.folder)))
        return next((found.get("mode") for found in manifests if found and found["metric"] is not None), None)

    def _prune(self, saved: Attempt, keep: int) -> None:
        """Later steps than `saved` are left alone."""
        earlier = [step for step in find_steps(self.folder) if step <= saved.step]
        if len(earlier) <= keep:
            return
        manifests = {step: self._manifest(step) for step in earlier}
        for step in expired(manifests, keep, self._keep_best, self._mode):
            folder = step_folder(saved.root, step)
            if manifests[step] or not is_newer(folder):
                delete_step(folder)
                self._verdicts.pop(step, None)

    def _first_whole(self, steps: list[int], use: Callable[[int], Any], depth: int = 3) -> Any:
        """`use` of the first step that it finds undamaged, with a warning for each one passed over."""
        damage = []
        for step in steps:
            try:
                result = use(step)
            except NewerFormatError:
                raise
            except CheckpointError as error:
                damage.append(f"step {step} is damaged: {error}")
                continue
            for cause in damage:
                warnings.warn(f"{cause} Falling back to step {step}.", stacklevel=depth)
            return result
        if damage:
            raise CheckpointError("\n".join([f"{self.folder} has no whole step.", *damage]))
        return None

    def _verified(self, step: int) -> int:
        """`step`, once every byte of it is known to be right."""
        checked, damage = self._known_damage(step)
        if not checked:
            folder = step_folder(self.folder, step)
            seen = fingerprint(folder)
            try:
                StoredStep(folder).verify()
            except NewerFormatError:
                raise
            except CheckpointError as error:
                damage = str(error)
            self._verdicts[step] = seen, damage
        if damage:
            raise CheckpointError(damage)
        return step

    def _contents(self) -> list[Any]:
        """Changes when another process saves. It may then delete a step that is being read, which is no damage."""
        root = listed(self.folder)
        return [fingerprint(step_folder(root, step)) for step in find_steps(root)]

    def _existing(self, step: int) -> int:
        step, steps = _count(step, "step", 0), find_steps(self.folder)
        if step not in steps:
            raise FileNotFoundError(f"{self.folder} has no step {step}; it has {steps or 'none'}.")
        return step

    def steps(self) -> list[int]:
        """The numbers of the saved steps, from the oldest. Nothing is read or checked."""
        self.wait()
        root = listed(self.folder)
        return [step for step in find_steps(root) if (step_folder(root, step) / MANIFEST).exists()]

    def latest_step(self) -> int | None:
        """The newest whole step, which is the one that `restore` gives, or None in an empty folder.

        To know that, it reads the step through once, unless this Manager has saved or restored it.
        """
        self.wait()
        while True:
            before = self._contents()
            try:
                return self._first_whole(find_steps(self.folder)[::-1], self._verified)
            except (CheckpointError, FileNotFoundError):
                if self._contents() == before:
                    raise

    def best_step(self) -> int | None:
        """The whole step with the best metric, or None if no step has one."""
        self.wait()
        manifests = {step: self._manifest(step) for step in find_steps(self.folder)}
        return self._first_whole(ranked(manifests, self._mode), self._verified)

    def extra(self, step: int | None = None) -> Any:
        """The `extra` that was saved with `step`, or with the newest whole step; None in an empty folder."""
        self.wait()
        step = self.latest_step() if step is None else self._existing(step)
        if step is None:
            return None
        manifest = read_manifest(step_folder(self.folder, step) / MANIFEST)
        extras = manifest.get("extras")
        if extras and len(extras) == jax.process_count():
            return extras[jax.process_index()]
        if extras:
            warnings.warn(
                f"step {step} has a different `extra` for each of {len(extras)} processes, but there are "
                f"{jax.process_count()} now, so this is process 0's.",
                stacklevel=2,
            )
        return manifest["extra"]

    def restore(self, like: Any, step: int | None = None) -> Any:
        """The saved tree, with every checksum verified.

        Args:
            like: A tree of the same structure, shapes and dtypes. Each array comes back with the sharding
                of its leaf here, which may be a `jax.ShapeDtypeStruct`. Its values are not used.
                A numpy array that is restored as one keeps its saved shape and dtype.
            step: The step to restore. By default the newest, or with a warning the newest undamaged one.

        Raises:
            CheckpointError: The step asked for is damaged, or all steps are.
            FileNotFoundError: There is no such step, or none at all.
            ValueError: `like` differs from the saved tree.
        """
        while True:
            with together("restoring"):
                self.wait()
                before = self._contents()
            try:
                return self._restore_any(like, step)
            except (CheckpointError, FileNotFoundError):
                if jax.process_count() > 1 or self._contents() == before:
                    raise

    def _restore_any(self, like: Any, step: int | None) -> Any:
        with together("restoring"):
            steps = find_steps(self.folder)[::-1] if step is None else [self._existing(step)]
        # Process 0's listing counts, so that all processes try the same steps.
        count = int(gather(len(steps))[0, 0])
        if count == 0:
            raise FileNotFoundError(f"{self.folder} has no saved step. Check `latest_step()` first.")
        steps = gather(*(steps + [0] * count)[:count])[0].tolist()
        if step is not None:
            return self._restore(steps[0], like)
        return self._first_whole(steps, lambda candidate: self._restore(candidate, like), depth=4)

    def _restore(self, step: int, like: Any) -> Any:
        """Each process checks the blocks that it reads, and damage that one finds counts for all."""
        folder = step_folder(self.folder, step)
        outcome, failure = _FINE, None
        try:
            seen = fingerprint(folder)
            tree = StoredStep(folder).restore(like, self._model)
        except Exception as error:
            damaged = isinstance(error, CheckpointError) and not isinstance(error, NewerFormatError)
            outcome, failure = _DAMAGED if damaged else _FAILED, error
        outcomes = gather(outcome)[:, 0]
        if outcomes.max() > outcome:
            kind = CheckpointError if outcomes.max() == _DAMAGED else RuntimeError
            failure = kind(f"{folder}: process {outcomes.argmax()} could not read it, and reports the cause.")
        if outcomes.max() != _FAILED:
            self._verdicts[step] = seen, None if failure is None else str(failure)
        if failure is not None:
            raise failure
        self._has_restored = True
        return tree
