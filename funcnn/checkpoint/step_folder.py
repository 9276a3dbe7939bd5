"""The folder of a Manager: which files are its own, and how a step is committed and deleted.

A step is written in a hidden folder, one shard file a process, and process 0 commits it with one rename.
A bucket has no rename, so there the shards go straight to the step's folder, and the manifest commits them.
The processes meet through the file system alone, because a collective issued from a background thread
could interleave differently with the training step's in each process, and deadlock.
"""

import contextlib
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.bucket_client import BucketError
from funcnn.checkpoint.files import (
    CheckpointError,
    Location,
    delete,
    identity,
    listed,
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
from funcnn.checkpoint.folder import inherit_access
from funcnn.checkpoint.manifest import (
    ARRAY_KINDS,
    FORMAT,
    MANIFEST,
    SHARD_FILE,
    NewerFormatError,
    read_manifest,
    write_manifest,
)

_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
_STAGING = re.compile(r"\.funcnn-[0-9a-f]{16}\.partial")


def step_folder(root: Location, step: int) -> Location:
    return root / f"step-{step:08d}"


def _shard_files(folder: Location) -> list[str]:
    return [name for name in names_in(folder) if SHARD_FILE.fullmatch(name)]


def _is_own(folder: Location) -> bool:
    """Whether a Manager wrote this step, even if it has since been damaged."""
    if isinstance(folder, BucketPath) and not (folder / MANIFEST).is_file():
        return False  # It is being written or deleted, or its writer died.
    if _shard_files(folder):
        return True
    try:
        with (folder / MANIFEST).open("rb") as file:
            return json.dumps(FORMAT).encode() in file.read(200)
    except BucketError:
        raise
    except OSError:
        return False


def find_steps(root: Location) -> list[int]:
    """The steps in `root` from the oldest, whole or not."""
    root = listed(root)
    matches = (_STEP.fullmatch(name) for name in names_in(root))
    return sorted(int(match[1]) for match in matches if match and _is_own(root / match[0]))


def fingerprint(folder: Location) -> tuple[Any, ...]:
    """A value that changes when any of a step's files does."""
    found, folder = [], listed(folder)
    for name in [MANIFEST, *_shard_files(folder)]:
        with contextlib.suppress(FileNotFoundError):
            found.append((name, identity((folder / name).stat())))
    return tuple(found)


def _staging_folder(root: Location, token: str) -> Location:
    return root / f".funcnn-{token}.partial"


def _sign(staging: Location) -> Location:
    """What exists for just as long as an attempt is open. In a bucket, a late report would revive the folder."""
    return staging / "open" if isinstance(staging, BucketPath) else staging


def open_attempt(root: Location, token: str) -> None:
    sign = _sign(_staging_folder(root, token))
    if isinstance(sign, BucketPath):
        sign.write_bytes(b"")
    make_folder(sign)


def _discard(folder: Location) -> None:
    """The rename makes it vanish at once. What a crash leaves of it, the next save removes."""
    if not isinstance(folder, BucketPath):
        folder = folder.rename(str(_staging_folder(folder.parent, new_token())))
    remove_tree(folder, ignore_errors=True)


def _delete_strays(root: Location, spared: str | None) -> None:
    """Deletes the shards in a bucket that no manifest lists, but for those of the attempt `spared`."""
    for folder in root.glob("step-*") if isinstance(root, BucketPath) else ():
        tokens = {name: name.split("-")[1] for name in _shard_files(folder) if _STEP.fullmatch(folder.name)}
        strays = [name for name, token in tokens.items() if token != spared]
        if (folder / MANIFEST).is_file():
            try:
                used = read_manifest(folder / MANIFEST)["files"] if len(set(tokens.values())) > 1 else strays
            except (CheckpointError, FileNotFoundError):
                continue
            strays = [name for name in strays if name not in used]
        delete(folder, strays)


def delete_step(folder: Location) -> None:
    """Deletes a step's own files, and its folder unless the user has put others there."""
    if folder.is_symlink():  # The user put it there, and its files live elsewhere.
        return
    shards = _shard_files(folder)
    if not isinstance(folder, BucketPath) and set(names_in(folder)) <= {MANIFEST, *shards}:
        _discard(folder)
    else:
        delete(folder, [MANIFEST])
        delete(folder, shards)


def is_newer(folder: Location) -> bool:
    """Whether the step is in a format that only a later funcnn reads."""
    try:
        read_manifest(folder / MANIFEST)
    except CheckpointError as error:
        return isinstance(error, NewerFormatError)
    return False


def check_replaceable(folder: Location) -> None:
    folder = listed(folder)
    if folder.is_file() or ((folder / MANIFEST).exists() and not _is_own(folder)):
        raise FileExistsError(f"{folder} was not written by a Manager. Move it, or save to another folder.")
    if folder.is_symlink():
        raise FileExistsError(f"{folder} is a link, and saving would overwrite its target. Remove the link.")
    if is_newer(folder):
        raise FileExistsError(f"{folder} was written by a newer funcnn. Upgrade, or save to another folder.")


class Attempt:
    """One process's share in writing one step."""

    def __init__(
        self, root: Location, step: int, token: str, process: int, processes: int, timeout: float
    ) -> None:
        self.root, self.token = root, token
        self.staging = _staging_folder(root, token)
        self.target = step_folder(root, step)
        place = self.target if isinstance(root, BucketPath) else self.staging
        self.shard_file = place / f"shards-{token}-{process:05d}.safetensors"
        self.step, self.process, self.processes, self.timeout = step, process, processes, timeout

    def begin(self) -> None:
        """Clears away what killed attempts left. Process 0 holds the folder's lock, so none is alive."""
        if not _sign(self.staging).exists():
            raise FileNotFoundError(
                f"{self.staging} is not visible here. All processes must share the folder."
            )
        if self.process == 0:
            for name in names_in(self.root):
                if _STAGING.fullmatch(name) and name != self.staging.name:
                    remove_tree(self.root / name, ignore_errors=True)
            _delete_strays(self.root, self.token)

    def _wait_until(self, done: Callable[[], bool], what: str) -> None:
        deadline, pause = time.monotonic() + self.timeout, 0.001
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.target}: {what} within {self.timeout:g} s, so it was not saved.")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)

    def _collect(self) -> list[dict[str, Any]]:
        """The other processes' reports, once they have all finished writing."""
        reports = [f"report-{process}.json" for process in range(1, self.processes)]

        def finished() -> bool:
            names = set(names_in(self.staging))
            for name in sorted(name for name in names if name.startswith("failed-")):
                raise RuntimeError(
                    f"{self.target} was not saved, because process {name.removeprefix('failed-')} failed. "
                    "Its own error gives the cause."
                )
            if not _sign(self.staging).exists():
                raise RuntimeError(
                    f"{self.target} was not saved, because another writer took the folder over."
                )
            return names.issuperset(reports)

        if reports:
            self._wait_until(finished, "another process did not write its shards")
        found = [read_json(self.staging / name, "report") for name in reports]
        delete(self.staging, reports)
        return found

    def finish(self, report: dict[str, Any], leaves: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        """Returns once the step is durable. `report` has this process's file, its pieces and `tree`."""
        report = {**report, "extra": fields["extra"]}
        if self.process != 0:
            write_json(self.staging / f"report-{self.process}.json", report, "report")
            self._wait_until(lambda: not _sign(self.staging).exists(), "process 0 did not commit the step")
            manifest = self.target / MANIFEST
            if not manifest.exists() or self.shard_file.name not in read_json(manifest, "manifest")["files"]:
                raise RuntimeError(f"{self.target} was not saved. The error in process 0 gives the cause.")
            return
        files = {}
        leaves = [{**leaf, "pieces": []} if leaf["kind"] in ARRAY_KINDS else leaf for leaf in leaves]
        reports = [report, *self._collect()]
        if len({json.dumps(part["extra"], sort_keys=True) for part in reports}) > 1:
            fields = {**fields, "extras": [part["extra"] for part in reports]}
        for process, part in enumerate(reports):
            if part["tree"] != report["tree"]:
                raise ValueError(f"processes 0 and {process} saved trees of different structures or shapes.")
            files[part["name"]] = part["file"]
            for number, piece in part["pieces"]:
                leaves[number]["pieces"].append({"file": part["name"], **piece})
        write_manifest(
            self.staging / MANIFEST, {"step": self.step, **fields, "files": files, "leaves": leaves}
        )
        self._commit(list(files))

    def _commit(self, files: list[str]) -> None:
        if isinstance(self.staging, Path) and isinstance(self.target, Path) and not self.target.exists():
            self.staging.rename(self.target)
            sync_folder(self.root)
            return
        # No rename replaces a folder atomically. The new shards have new names, so the manifest decides.
        inherit_access(self.staging / MANIFEST, self.target / MANIFEST)
        old = [name for name in _shard_files(self.target) if name not in files]
        for name in files if self.shard_file.parent == self.staging else ():
            inherit_access(self.staging / name, self.target / (old[0] if old else MANIFEST))
            move(self.staging / name, self.target / name)
        sync_folder(self.target)
        move(self.staging / MANIFEST, self.target / MANIFEST)
        sync_folder(self.target)
        delete(self.target, old)
        remove_tree(self.staging)

    def abandon(self) -> None:
        """Tells the other processes that this attempt has failed, and frees its space."""
        with contextlib.suppress(OSError):
            if self.process == 0:
                _discard(self.staging)
                _delete_strays(self.root, None)
            else:
                write_file(self.staging / f"failed-{self.process}", b"")
