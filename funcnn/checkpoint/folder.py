"""The one way to change a folder: under its lock, and all at once.

No rename replaces several files, nor a folder that is a mount point or holds the user's files too. So new
files are written in a hidden folder first, and readers are kept out by the *entry*: the weights file or
index, without which no library opens a model. If the entry is all that they would see change, replacing it
commits the save. Otherwise:

1. The plan is written beside the new files.
2. The old entry is deleted, which commits the save.
3. The other files move into place, and the new entry last.

A folder with a plan and no entry is thus between 2 and 3, and the next reader or writer finishes the job.

In a bucket the lock is a lease, and a move is a copy. So what no reader can mistake is written in its place.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock

from funcnn.checkpoint.background import finish_saves
from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import (
    CheckpointError,
    Location,
    delete,
    inside,
    lexists,
    make_folder,
    move,
    names_in,
    new_token,
    read_json,
    remove_tree,
    sync_folder,
    write_file,
    write_json,
)
from funcnn.checkpoint.lease import leased

_LOCK = ".funcnn.lock"
_DRAFT = ".funcnn-draft"
_PLAN = ".plan.json"


@contextlib.contextmanager
def _file_lock(file: Path) -> Iterator[Path]:
    with FileLock(file, thread_local=False):
        try:
            yield file.parent
        finally:
            # filelock lets go of a file that was deleted while it waited. Windows refuses to delete it.
            with contextlib.suppress(OSError):
                file.unlink()


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Location]:
    """Makes the folder and waits until no other thread or process writes to it. Any thread may end the block.

    All changes must go through the path that it gives, which in a bucket stops a writer that has lost the lock.
    """
    make_folder(folder)
    finish_saves(folder)  # filelock would refuse to wait for a lock that this thread handed to one of them.
    file = folder / _LOCK
    with leased(file) if isinstance(file, BucketPath) else _file_lock(file) as held:
        _settle(held)
        yield held


def _is_half_done(folder: Location) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return any(_committed_plan(folder, draft) for draft in _drafts(folder))
    return True


def recover(folder: Location) -> None:
    """Waits for a save that is being committed, or finishes one whose writer died."""
    if not _is_half_done(folder):
        return
    try:
        with locked(folder):
            pass
    except OSError as error:
        if not _is_half_done(folder):  # A reader that may not write has waited for a live writer.
            return
        raise CheckpointError(
            f"{folder}: a save was interrupted, and finishing it failed ({error}). Open the folder, or a "
            f"copy that includes {_DRAFT}, with the right to write to it."
        ) from error


def inherit_access(new: Location, old: Location) -> None:
    """Gives a file the mode and group of the one that it replaces, if there is one."""
    if isinstance(new, Path) and isinstance(old, Path) and old.is_file():
        before = old.stat()
        if before.st_gid != new.stat().st_gid:
            with contextlib.suppress(PermissionError):  # Only its members may choose a group.
                os.chown(new, -1, before.st_gid)
        if before.st_mode != new.stat().st_mode:
            new.chmod(stat.S_IMODE(before.st_mode))


def _place(folder: Location, name: object) -> Location:
    """The path of a file to write or delete. A link to a file is replaced, and what it points to stays."""
    path = inside(folder / _PLAN, name)
    if isinstance(path, BucketPath):
        return path
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"saving would replace the folder {path} with a file. Move it.")
    for parent in (folder / part for part in map(str, PurePath(str(name)).parents[:-1])):
        if parent.is_symlink() or parent.is_file():
            raise FileExistsError(f"saving would change {path}, but {parent} is a link or a file. Move it.")
    return path


def _delete(folder: Location, names: Sequence[str]) -> None:
    for name in names:
        parent = _place(folder, name).parent
        delete(folder, [name])
        if isinstance(parent, Path) and parent != folder and parent.is_dir() and not os.listdir(parent):
            parent.rmdir()
    sync_folder(folder)


def _move_in(folder: Location, draft: Location, names: Sequence[str]) -> None:
    """Files that are in their places already are passed over."""
    paths = {name: _place(folder, name) for name in names}
    for name, path in paths.items():
        if (draft / name).is_file():
            make_folder(path.parent)
            move(draft / name, path)
    for parent in {path.parent for path in paths.values()}:
        sync_folder(parent)


def _drafts(folder: Location) -> list[Location]:
    """Each writer has its own, so that one that wakes from a pause never touches its successor's."""
    root = folder / _DRAFT
    try:
        return [] if root.is_symlink() else [root / name for name in names_in(root)]
    except PermissionError:  # It is another user's.
        return []


def _committed_plan(folder: Location, draft: Location) -> dict[str, Any] | None:
    """An entry in the folder means that the plan has not begun, is done, or was overtaken by another tool."""
    path = draft / _PLAN
    if draft.is_symlink() or not path.is_file():
        return None
    try:
        plan = read_json(path, "plan")
    except CheckpointError:
        if path.exists():
            raise
        return None  # Its writer has just finished.
    if not all(isinstance(plan.get(key), list) for key in ("entries", "delete", "move")):
        raise CheckpointError(f"{path}: the plan of an interrupted save is damaged. Delete {draft.parent}.")
    return None if any(inside(folder / _PLAN, name).is_file() for name in plan["entries"]) else plan


def _settle(folder: Location) -> None:
    """Finishes a draft that was committed, and drops one that was not."""
    for draft in _drafts(folder):
        if plan := _committed_plan(folder, draft):
            _delete(folder, plan["delete"])
            _move_in(folder, draft, plan["move"][:-1])
            _move_in(folder, draft, plan["move"][-1:])
        if not draft.is_symlink() and draft.is_dir():
            delete(draft, [f"{_PLAN}.partial", _PLAN])
    remove_tree(folder / _DRAFT)


@contextlib.contextmanager
def replacing(
    folder: Location,
    weights: Sequence[str],
    entries: Sequence[str],
    old_shards: Sequence[str],
    companions: Mapping[str, bytes | Location | None],
) -> Iterator[Callable[[str], Location]]:
    """Tells where to write each of `weights`, and commits them when the block ends.

    Args:
        folder: The folder to change, from `locked`.
        weights: The new shards, under names that are not in use, and last the new entry.
        entries: Every name under which readers look for these weights, from the one they prefer.
        old_shards: The shards to delete.
        companions: Other files: their content, a file to copy, or None to delete them.
    """
    *shards, entry = weights
    changes = {name: data for name, data in companions.items() if not _holds(folder / name, data)}
    written = {name: data for name, data in changes.items() if data is not None}
    # Last goes the one that readers prefer, so that they never fall back to older weights.
    old_entries = [name for name in reversed(entries) if lexists(folder / name)]
    for name in [*weights, *old_entries, *old_shards, *changes]:
        _place(folder, name)
    draft = folder / _DRAFT / new_token()
    # No index lists the new shards yet, and a file that depends on no other is whole whenever it arrives.
    in_place = [] if isinstance(folder, Path) else shards if shards or companions else weights
    try:
        if isinstance(draft, Path):
            draft.parent.mkdir(mode=0o700)
            draft.mkdir()
        for name, data in written.items():
            make_folder((draft / name).parent)
            write_file(draft / name, data if isinstance(data, bytes) else data.read_bytes())
            inherit_access(draft / name, folder / name if isinstance(data, bytes) else data)
        try:
            yield lambda name: (folder if name in in_place else draft) / name
        except BaseException:
            with contextlib.suppress(OSError):
                delete(folder, [name for name in shards if name in in_place])
            raise
        for name in weights if old_entries else ():
            inherit_access(draft / name, folder / old_entries[-1])
        if changes:
            stale = [*(name for name in changes if name not in written), *old_shards]
            for parent in {folder, draft.parent, *((draft / name).parent for name in [*written, entry])}:
                sync_folder(parent)
            plan = {"entries": entries, "delete": stale, "move": [*written, *weights]}
            write_json(draft / _PLAN, plan, "plan")
            _delete(folder, old_entries)
        else:
            _move_in(folder, draft, shards)
            _move_in(folder, draft, [entry])
            _delete(folder, [*(name for name in old_entries if name != entry), *old_shards])
    finally:
        _settle(folder)


def _holds(path: Location, data: bytes | Location | None) -> bool:
    if not path.is_file():
        return data is None
    return isinstance(data, bytes) and path.read_bytes() == data
