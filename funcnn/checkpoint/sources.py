"""From a file, a folder or a Hub id to named tensors."""

import codecs
import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import (
    Address,
    CheckpointError,
    Location,
    identity,
    inside,
    listed,
    locate,
    names_in,
    read_json,
    require_file,
)
from funcnn.checkpoint.folder import recover
from funcnn.checkpoint.safetensors_file import read_safetensors
from funcnn.checkpoint.torch_file import is_torch_file, read_torch
from funcnn.core.extras import require

INDEX_SUFFIX = ".index.json"
# In the order in which transformers looks for them.
_USUAL_NAMES = [
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX)
]
_SUFFIXES = (
    (".safetensors" + INDEX_SUFFIX,),
    (".safetensors",),
    (INDEX_SUFFIX,),
    (".pt", ".pth", ".bin", ".ckpt"),
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\b(-[0-9a-f]{16})?")
# What transformers' Trainer writes beside the weights.
_NOT_WEIGHTS = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth")


def _choose_weights(names: Collection[str], where: object) -> str:
    """Which of the files of a folder or repository holds the weights, or their index."""
    for name in _USUAL_NAMES:
        if name in names:
            return name
    visible = sorted(name for name in names if "/" not in name and not name.startswith("."))
    # Shards that are to replace a file count only once their index has arrived.
    visible = [name for name in visible if not (_SHARD.search(name) and _SHARD.sub("", name) in names)]
    for suffixes in _SUFFIXES:
        found = [name for name in visible if name.endswith(suffixes) and not _NOT_WEIGHTS.fullmatch(name)]
        if any(_SHARD.search(name) for name in found):
            raise CheckpointError(
                f"{where}: there are shards such as {found[0]}, but their index is missing."
            )
        if len(found) > 1:
            advice = "Pass the path of one."
            if isinstance(where, str):
                advice += f" resolve({where!r}, files={found[0]!r}, weights=False) downloads it to a folder."
            raise ValueError(f"{where} holds several checkpoints: {', '.join(found)}. {advice}")
        if found:
            return found[0]
    if any(name.startswith("step-") or name == "manifest.json" for name in visible):
        raise FileNotFoundError(f"{where} holds a Manager's steps. Read them with `Manager.restore`.")
    raise FileNotFoundError(
        f"{where} holds no weights: expected model.safetensors, an index with its shards, or a PyTorch file."
    )


def read_index(path: Location) -> dict[str, Location]:
    """The shard of each tensor."""
    weight_map = read_json(path, "index").get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f'{path}: an index needs a "weight_map" object, from tensor names to files.')
    return {name: inside(path, shard) for name, shard in weight_map.items()}


def _download(repository: str, revision: str | None, files: Iterable[str], weights: bool) -> Path:
    hub = require("huggingface_hub", f"{repository!r} is not a local path, and reading it as a Hub id")

    def fetch(patterns: list[str], revision: str | None) -> Path:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    try:
        names = hub.list_repo_files(repository, revision=revision)
    except Exception as error:  # The client raises its HTTP library's own errors when there is no network.
        cached = _cached_snapshot(hub, repository, revision)
        if cached is None:
            at = f" at revision {revision!r}" if revision else ""
            raise FileNotFoundError(
                f"{repository!r} is not a local file or folder, and the Hub did not give it{at}: {error}"
            ) from error
        return cached
    chosen = [_choose_weights(names, repository)] if weights else []
    folder = fetch([*files, *map(glob.escape, chosen)], revision)
    if chosen and chosen[0].endswith(INDEX_SUFFIX):
        shards = {
            cast(Path, shard).relative_to(folder).as_posix()
            for shard in read_index(folder / chosen[0]).values()
        }
        # The folder is named after the commit, so the shards match the index even if the branch has moved.
        fetch([glob.escape(shard) for shard in sorted(shards)], folder.name)
    return folder


def _cached_snapshot(hub: Any, repository: str, revision: str | None) -> Path | None:
    try:
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except (OSError, ValueError):
        return None


def resolve(
    source: Address,
    *,
    revision: str | None = None,
    files: Iterable[str] = (),
    weights: bool = True,
) -> Location:
    """The file or folder of a source, downloaded first if it is a Hub id. What is in a bucket stays there.

    Args:
        source: A file, a folder, a URL, or a Hub id such as `"timm/resnet18.a1_in1k"`. A local path wins.
        revision: A branch, tag or commit on the Hub.
        files: Names or globs of more files to download, where the repository has them.
        weights: Whether to download the weights. Only one format is fetched, safetensors if there is one.
    """
    if not isinstance(source, str | os.PathLike | BucketPath):
        raise TypeError(
            f"expected a file, a folder or a Hub id, got {type(source).__name__}. "
            "For tensors in memory, use `load_state_dict(model, tensors)`."
        )
    path = locate(source)
    recover(path if (is_folder := path.is_dir()) else path.parent)
    for candidate in (path, path.parent / f"{path.name}{INDEX_SUFFIX}"):
        if is_folder or candidate.exists():
            if revision is not None:
                raise ValueError(f"revision={revision!r} needs a Hub id, but {source} is a path.")
            return candidate
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith(sum(_SUFFIXES, ())):
        return _download(source, revision, [files] if isinstance(files, str) else files, weights)
    raise FileNotFoundError(f"{path} does not exist.")


def _versions(folder: Location) -> list[Any]:
    versions = []
    for name in (*_USUAL_NAMES, "adapter_model.safetensors"):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            versions.append((name, identity((folder / name).stat())))
    return versions


@contextlib.contextmanager
def steady(folder: Location) -> Iterator[None]:
    """Raises if a model is saved to the folder during the block, which reads its configuration and weights."""
    recover(folder)
    before = _versions(folder)
    try:
        yield
    finally:
        if _versions(folder) != before:
            raise CheckpointError(f"{folder} was saved again while it was being read. Read it again.")


def _start(path: Location) -> bytes:
    require_file(path)
    with path.open("rb") as file:
        return file.read(64)


def _is_json(start: bytes) -> bool:
    if start[4:8] == b"\0\0\0\0":  # The high bytes of a safetensors header's length.
        return False
    text = (
        start.removeprefix(codecs.BOM_UTF8)
        .removeprefix(codecs.BOM_UTF16_LE)
        .removeprefix(codecs.BOM_UTF16_BE)
    )
    return text.lstrip(b" \t\r\n\0").startswith(b"{")


def _read_file(path: Location, select: str | None) -> dict[str, Any]:
    if is_torch_file(_start(path)):
        return read_torch(path, select)
    tensors = read_safetensors(path)
    if select is not None:
        raise ValueError(f"select={select!r} needs a nested PyTorch file, but {path} is safetensors.")
    return tensors


def _read_shards(index: Location, select: str | None) -> dict[str, Any]:
    shard_of = read_index(index)
    shards = {path: _read_file(path, select) for path in dict.fromkeys(shard_of.values())}
    for name, path in shard_of.items():
        if name not in shards[path]:
            raise CheckpointError(
                f"{path}: {index.name} lists {name!r:.200} in this shard, but it is not there."
            )
    return {name: shards[path][name] for name, path in shard_of.items()}


def read(source: Address, *, revision: str | None = None, select: str | None = None) -> Mapping[str, Any]:
    """The tensors of a checkpoint by name, without reading their values.

    Each has `shape`, `dtype` and `T`. Indexing it, or `numpy.asarray`, reads those elements into a numpy
    array. Only PyTorch's legacy and compressed files are read whole.

    Args:
        source: A safetensors file, an index of shards, a file written by `torch.save` (each recognised by
            its content), a folder that holds one of them, or a Hub id. A file or a folder may be an `s3://`
            or `gs://` URL.
        revision: A branch, tag or commit on the Hub.
        select: Which state dict to take from a PyTorch file that holds several, such as `"ema"`.

    Raises:
        CheckpointError: A file is damaged, or is not a checkpoint.
    """
    path = resolve(source, revision=revision)
    if path.is_dir():
        path = listed(path)
        path = path / _choose_weights(names_in(path), path)
    return _read_shards(path, select) if _is_json(_start(path)) else _read_file(path, select)
