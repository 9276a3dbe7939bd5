"""Reading from an iterator in a thread, a fixed number of items ahead."""

import collections
import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

# How many seconds to wait for the thread to end. A stream that blocks must not hold up a `break` or an exit.
_PATIENCE = 2.0


class Reader:
    """Calls `read()` in order, `depth` times more than its results have been taken.

    The number never depends on timing, so neither do the random numbers that a loader has drawn.
    """

    def __init__(self, read: Callable[[], Any], depth: int) -> None:
        self._read, self._depth = read, depth
        self._ahead: collections.deque[Future[Any]] = collections.deque()
        self._tasks: Any = None
        self.stop: Callable[[], Any] = lambda: None
        """Ends the thread once it has read what was asked. `start` goes on from there."""

    def start(self) -> None:
        """Starts to read ahead."""
        self.stop()
        self.wait()
        if self._depth:
            self._tasks = queue.SimpleQueue()
            thread = threading.Thread(
                target=_work, args=(self._read, self._tasks), name="funcnn.data", daemon=True
            )
            thread.start()
            # This runs at exit too. Python would otherwise end the thread inside a library, which can abort.
            self.stop = weakref.finalize(self, _stop, thread, self._tasks)
            self._fill()

    def take(self) -> Any:
        """The next result of `read()`, or its exception."""
        if not self._depth:
            return self._read()
        self._ahead[0].exception()  # Interrupted while it waits here, it loses nothing.
        first = self._ahead.popleft()
        self._fill()
        return first.result()

    def wait(self) -> None:
        """Returns when the thread has nothing left to read."""
        concurrent.futures.wait(self._ahead)

    def release(self) -> None:
        """Lets go of the iterator, which may have worker processes, and of what was read from it."""
        self._read = lambda: None
        self._ahead = collections.deque(future for future in self._ahead if not future.done())

    def _fill(self) -> None:
        while len(self._ahead) < self._depth:
            self._ahead.append(Future())
            self._tasks.put(self._ahead[-1])


def _work(read: Callable[[], Any], tasks: "queue.SimpleQueue[Future[Any] | None]") -> None:
    for future in iter(tasks.get, None):
        assert future is not None
        try:
            future.set_result(read())
        except BaseException as error:
            future.set_exception(error)


def _stop(thread: threading.Thread, tasks: "queue.SimpleQueue[Any]") -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(_PATIENCE)
