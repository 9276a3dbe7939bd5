"""The saves that this process is writing behind its training loop."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

# A folder's saves hold its lock in turn, so the last to start is the last to end.
_last_saves: dict[tuple[int, str], Future[None]] = {}
_changing = threading.RLock()


def _key(folder: Path) -> tuple[int, str]:
    return os.getpid(), os.path.realpath(folder)  # A forked child has none of its parent's threads.


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Runs a function in a thread that Python waits for at exit. Once it is exiting, runs it here."""
    pool = ThreadPoolExecutor(1, "funcnn-checkpoint")
    try:
        return pool.submit(function)
    except RuntimeError:
        future: Future[Any] = Future()
        future.set_result(function())
        return future
    finally:
        pool.shutdown(wait=False)


def start_save(folder: Path, write: Callable[[], None]) -> Future[None]:
    """Starts a save that `finish_saves` waits for, even if its Manager is dropped."""
    key = _key(folder)

    def forget(done: Future[None]) -> None:
        with _changing:
            if _last_saves.get(key) is done:
                del _last_saves[key]

    with _changing:
        future = _last_saves[key] = in_background(write)
    future.add_done_callback(forget)
    return future


def finish_saves(folder: Path) -> None:
    """Waits for the folder's saves. Their errors are left for the Managers that started them."""
    if (future := _last_saves.get(_key(folder))) is not None:
        future.exception()
