"""The one way to change a folder: under its lock, and all at once.

No rename replaces several files, nor a folder that is a mount point or holds the user's files too. So new
files are written in a hidden folder first, and readers are kept out by the *entry*: the weights file or
index, without which no library opens a model. If the entry is all that they would see change, replacing it
commits the save. Otherwise:

1. The plan is written beside the new files.
2. The old entry is deleted, which commits the save.
3. The other files move into place, and the new entry last.

A folder with a plan and no entry is thus between 2 and 3, and the next reader or writer finishes the job.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from funcnn.checkpoint.background import finish_saves
from funcnn.checkpoint.files import (
    CheckpointError,
    create,
    inside,
    make_folder,
    read_json,
    sync_folder,
    write_json,
)

_LOCK = ".funcnn.lock"
_DRAFT = ".funcnn-draft"
_PLAN = ".plan.json"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and waits until no other thread or process writes to it. Any thread may end the block."""
    make_folder(folder)
    finish_saves(folder)  # filelock would refuse to wait for a lock that this thread handed to one of them.
    with FileLock(folder / _LOCK, thread_local=False):
        try:
            _settle(folder)
            yield
        finally:
            # filelock lets go of a file that was deleted while it waited. Windows refuses to delete it.
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


def recover(folder: Path) -> None:
    """Waits for a save that is being committed, or finishes one whose writer died."""
    with contextlib.suppress(FileNotFoundError):
        if not _committed_plan(folder):
            return
    try:
        with locked(folder):
            pass
    except OSError as error:
        raise CheckpointError(
            f"{folder}: a save was interrupted, and finishing it failed ({error}). Open the folder, or a "
            f"copy that includes {_DRAFT}, with the right to write to it."
        ) from error


def inherit_access(new: Path, old: Path) -> None:
    """Gives a file the mode and group of the one that it replaces, if there is one."""
    if old.is_file():
        before = old.stat()
        if before.st_gid != new.stat().st_gid:
            with contextlib.suppress(PermissionError):  # Only its members may choose a group.
                os.chown(new, -1, before.st_gid)
        if before.st_mode != new.stat().st_mode:
            new.chmod(stat.S_IMODE(before.st_mode))


def _place(folder: Path, name: object) -> Path:
    """The path of a file to write or delete. A link to a file is replaced, and what it points to stays."""
    path = inside(folder / _PLAN, name)
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"saving would replace the folder {path} with a file. Move it.")
    for parent in (folder / part for part in path.relative_to(folder).parents[:-1]):
        if parent.is_symlink() or parent.is_file():
            raise FileExistsError(f"saving would change {path}, but {parent} is a link or a file. Move it.")
    return path


def _delete(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        path = _place(folder, name)
        path.unlink(missing_ok=True)
        if path.parent != folder and path.parent.is_dir() and not os.listdir(path.parent):
            path.parent.rmdir()
    sync_folder(folder)


def _move_in(folder: Path, names: Sequence[str]) -> None:
    """Files that have moved already are passed over."""
    paths = {name: _place(folder, name) for name in names}
    for name, path in paths.items():
        if (folder / _DRAFT / name).exists():
            make_folder(path.parent)
            os.replace(folder / _DRAFT / name, path)
    for parent in {path.parent for path in paths.values()}:
        sync_folder(parent)


def _committed_plan(folder: Path) -> dict[str, Any] | None:
    """An entry in the folder means that the plan has not begun, is done, or was overtaken by another tool."""
    path = folder / _DRAFT / _PLAN
    if not os.path.isfile(path) or path.parent.is_symlink():
        return None
    try:
        plan = read_json(path, "plan")
    except CheckpointError:
        if path.exists():
            raise
        return None  # Its writer has just finished.
    if not all(isinstance(plan.get(key), list) for key in ("entries", "delete", "move")):
        raise CheckpointError(f"{path}: the plan of an interrupted save is damaged. Delete {path.parent}.")
    return None if any(inside(folder / _PLAN, name).exists() for name in plan["entries"]) else plan


def _settle(folder: Path) -> None:
    """Finishes a draft that was committed, and drops one that was not."""
    if plan := _committed_plan(folder):
        _delete(folder, plan["delete"])
        _move_in(folder, plan["move"][:-1])
        _move_in(folder, plan["move"][-1:])
    if (folder / _DRAFT).exists():
        (folder / _DRAFT / _PLAN).unlink(missing_ok=True)
        shutil.rmtree(folder / _DRAFT)


@contextlib.contextmanager
def replacing(
    folder: Path,
    weights: Sequence[str],
    entries: Sequence[str],
    old_shards: Sequence[str],
    companions: Mapping[str, bytes | Path | None],
) -> Iterator[Path]:
    """Gives a place to write `weights`, and commits them when the block ends. The caller holds the lock.

    Args:
        folder: The folder to change.
        weights: The new shards, under names that are not in use, and last the new entry.
        entries: Every name under which readers look for these weights, from the one they prefer.
        old_shards: The shards to delete.
        companions: Other files: their content, a file to copy, or None to delete them.
    """
    *shards, entry = weights
    changes = {name: data for name, data in companions.items() if not _holds(folder / name, data)}
    written = {name: data for name, data in changes.items() if data is not None}
    # Last goes the one that readers prefer, so that they never fall back to older weights.
    old_entries = [name for name in reversed(entries) if os.path.lexists(folder / name)]
    for name in [*weights, *old_entries, *old_shards, *changes]:
        _place(folder, name)
    draft = folder / _DRAFT
    try:
        draft.mkdir(mode=0o700)
        for name, data in written.items():
            make_folder((draft / name).parent)
            with create(draft / name) as file:
                file.write(data.read_bytes() if isinstance(data, Path) else data)
            inherit_access(draft / name, data if isinstance(data, Path) else folder / name)
        yield draft
        for name in weights if old_entries else ():
            inherit_access(draft / name, folder / old_entries[-1])
        if changes:
            stale = [*(name for name in changes if name not in written), *old_shards]
            for parent in {folder, *((draft / name).parent for name in [*written, entry])}:
                sync_folder(parent)
            plan = {"entries": entries, "delete": stale, "move": [*written, *weights]}
            write_json(draft / _PLAN, plan, "plan")
            _delete(folder, old_entries)
        else:
            _move_in(folder, shards)
            _move_in(folder, [entry])
            _delete(folder, [*(name for name in old_entries if name != entry), *old_shards])
    finally:
        _settle(folder)


def _holds(path: Path, data: bytes | Path | None) -> bool:
    if not path.is_file():
        return data is None
    return isinstance(data, bytes) and path.read_bytes() == data
