"""The saves that this process is writing behind its training loop."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.files import Location

# A folder's saves hold its lock in turn, so the last to start is the last to end.
_last_saves: dict[tuple[int, str], Future[None]] = {}
_changing = threading.RLock()


class _Unsettled(dict[Future[None], tuple[int, str]]):
    """The folder of each save that is running, or whose error nobody has been given.

    An `atexit` function cannot set the exit status, and `os._exit` there would skip the program's own cleaning
    up. So this lives in `sys`, which Python takes apart last, and fails the program from there.
    """

    # Held here, because the modules are empty by then.
    _tools = os.getpid, gc.callbacks, gc.collect, os._exit

    def __del__(self) -> None:
        getpid, callbacks, collect, leave = self._tools
        if getpid() in [process for process, _ in self.values()]:
            # An error's frames can keep the program's globals, and so its files, which must be flushed first.
            self.clear()
            callbacks.clear()  # JAX has one, which its empty module would fail
            collect()
            leave(1)


def _unsettled() -> _Unsettled:
    return vars(sys).setdefault("_funcnn_saves", _Unsettled())


def _key(folder: Location) -> tuple[int, str]:
    # A forked child has none of its parent's threads.
    return os.getpid(), str(folder) if isinstance(folder, BucketPath) else os.path.realpath(folder)


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Runs a function in a thread that Python waits for at exit. Once it is exiting, runs it here."""
    pool = ThreadPoolExecutor(1, "funcnn-checkpoint")
    try:
        return pool.submit(function)
    except RuntimeError:
        future: Future[Any] = Future()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        return future
    finally:
        pool.shutdown(wait=False)


def start_save(folder: Location, write: Callable[[], None]) -> Future[None]:
    """Starts a save that `finish_saves` waits for, even if its Manager is dropped."""
    key = _key(folder)

    def forget(done: Future[None]) -> None:
        with _changing:
            if _last_saves.get(key) is done:
                del _last_saves[key]
            if done.exception() is None:
                _unsettled().pop(done, None)

    with _changing:
        future = _last_saves[key] = in_background(write)
        _unsettled()[future] = key
    future.add_done_callback(forget)
    return future


def finish_saves(folder: Location) -> None:
    """Waits for the folder's saves. Their errors are left for `raise_failure`."""
    if (future := _last_saves.get(_key(folder))) is not None:
        future.exception()


def raise_failure(save: Future[None]) -> None:
    """Raises the error of a save that has ended, if it has one. The program then knows of it."""
    with _changing:
        _unsettled().pop(save, None)
    save.result()


def raise_failures(folder: Location) -> None:
    """Raises an error of the folder's saves that nobody has been given, as when its Manager was dropped."""
    with _changing:
        ended = [save for save, key in _unsettled().items() if key == _key(folder) and save.done()]
    for save in ended:
        raise_failure(save)
