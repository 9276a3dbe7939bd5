"""The folder of a Manager: which files are its own, and how a step is committed and deleted.

A step is written in a hidden folder, one shard file a process, and process 0 commits it with one rename.
The processes meet through the file system alone, because a collective issued from a background thread
could interleave differently with the training step's in each process, and deadlock.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from funcnn.checkpoint.files import CheckpointError, identity, new_token, read_json, sync_folder, write_json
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


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _shard_files(folder: Path) -> list[str]:
    return [name for name in _names(folder) if SHARD_FILE.fullmatch(name)]


def _is_own(folder: Path) -> bool:
    """Whether a Manager wrote this folder, even if it has since been damaged."""
    if _shard_files(folder):
        return True
    try:
        with open(folder / MANIFEST, "rb") as file:
            return json.dumps(FORMAT).encode() in file.read(200)
    except OSError:
        return False


def find_steps(root: Path) -> list[int]:
    """The steps in `root` from the oldest, whole or not."""
    matches = (_STEP.fullmatch(name) for name in _names(root))
    return sorted(int(match[1]) for match in matches if match and _is_own(root / match[0]))


def fingerprint(folder: Path) -> tuple[Any, ...]:
    """A value that changes when any of a step's files does."""
    found = []
    for name in [MANIFEST, *_shard_files(folder)]:
        with contextlib.suppress(FileNotFoundError):
            found.append((name, identity((folder / name).stat())))
    return tuple(found)


def staging_folder(root: Path, token: str) -> Path:
    return root / f".funcnn-{token}.partial"


def _discard(folder: Path) -> None:
    """The rename makes it vanish at once. What a crash leaves of it, the next save removes."""
    shutil.rmtree(folder.rename(staging_folder(folder.parent, new_token())), ignore_errors=True)


def delete_step(folder: Path) -> None:
    """Deletes a step's own files, and its folder unless the user has put others there."""
    if folder.is_symlink():  # The user put it there, and its files live elsewhere.
        return
    own = [MANIFEST, *_shard_files(folder)]
    if set(_names(folder)) <= set(own):
        _discard(folder)
        return
    for name in own:
        (folder / name).unlink(missing_ok=True)


def is_newer(folder: Path) -> bool:
    """Whether the step is in a format that only a later funcnn reads."""
    try:
        read_manifest(folder / MANIFEST)
    except CheckpointError as error:
        return isinstance(error, NewerFormatError)
    return False


def check_replaceable(folder: Path) -> None:
    if folder.is_file() or ((folder / MANIFEST).exists() and not _is_own(folder)):
        raise FileExistsError(f"{folder} was not written by a Manager. Move it, or save to another folder.")
    if folder.is_symlink():
        raise FileExistsError(f"{folder} is a link, and saving would overwrite its target. Remove the link.")
    if is_newer(folder):
        raise FileExistsError(f"{folder} was written by a newer funcnn. Upgrade, or save to another folder.")


class Attempt:
    """One process's share in writing one step."""

    def __init__(
        self, root: Path, step: int, token: str, process: int, processes: int, timeout: float
    ) -> None:
        self.staging = staging_folder(root, token)
        self.target = step_folder(root, step)
        self.shard_file = self.staging / f"shards-{token}-{process:05d}.safetensors"
        self.step, self.process, self.processes, self.timeout = step, process, processes, timeout

    def begin(self) -> None:
        """Clears away what killed attempts left. Process 0 holds the folder's lock, so none is alive."""
        if not self.staging.is_dir():
            raise FileNotFoundError(
                f"{self.staging} is not visible here. All processes must share the folder."
            )
        for name in _names(self.staging.parent) if self.process == 0 else ():
            if _STAGING.fullmatch(name) and name != self.staging.name:
                shutil.rmtree(self.staging.parent / name, ignore_errors=True)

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
            names = set(_names(self.staging))
            for name in sorted(name for name in names if name.startswith("failed-")):
                raise RuntimeError(
                    f"{self.target} was not saved, because process {name.removeprefix('failed-')} failed. "
                    "Its own error gives the cause."
                )
            return names.issuperset(reports)

        self._wait_until(finished, "another process did not write its shards")
        found = [read_json(self.staging / name, "report") for name in reports]
        for name in reports:
            (self.staging / name).unlink()
        return found

    def finish(self, report: dict[str, Any], leaves: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        """Returns once the step is durable. `report` has this process's file, its pieces and `tree`."""
        report = {**report, "extra": fields["extra"]}
        if self.process != 0:
            write_json(self.staging / f"report-{self.process}.json", report, "report")
            self._wait_until(lambda: not self.staging.exists(), "process 0 did not commit the step")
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
        if not self.target.exists():
            self.staging.rename(self.target)
            sync_folder(self.target.parent)
            return
        # No rename replaces a folder atomically. The new shards have new names, so the manifest decides.
        inherit_access(self.staging / MANIFEST, self.target / MANIFEST)
        old = _shard_files(self.target)
        for name in files:
            inherit_access(self.staging / name, self.target / (old[0] if old else MANIFEST))
            (self.staging / name).rename(self.target / name)
        sync_folder(self.target)
        os.replace(self.staging / MANIFEST, self.target / MANIFEST)
        sync_folder(self.target)
        for name in old:
            (self.target / name).unlink()
        self.staging.rmdir()

    def abandon(self) -> None:
        """Tells the other processes that this attempt has failed, and frees its space."""
        with contextlib.suppress(OSError):
            if self.process == 0:
                _discard(self.staging)
            else:
                (self.staging / f"failed-{self.process}").touch()
