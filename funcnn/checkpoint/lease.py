"""The lock of a folder in a bucket: an object that its holder keeps rewriting.

A writer that has watched it stay the same for `SECONDS` takes it over, so no two clocks are compared. The
holder may only have been paused, so the lease alone is not enough:

1. Whatever publishes a save is a copy, by the server, of an object in the writer's own hidden folder.
2. The writer confirms the lease before each copy and deletion, and that it is not about to run out.
3. Its successor deletes that folder before it judges what else is left over.
"""

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Iterator

from funcnn.checkpoint.bucket import BucketPath
from funcnn.checkpoint.bucket_client import BucketError, NoAnswerError
from funcnn.checkpoint.files import new_token

# Longer than a request is retried, so that none arrives late from a holder that was cut off.
SECONDS = 60.0
RENEWAL_SECONDS = 5.0


class _Lease:
    def __init__(self, file: BucketPath) -> None:
        self.file, self.token = file, new_token().encode()
        self.failure: NoAnswerError | None = None
        self.folder = dataclasses.replace(file.parent, guard=self)
        self.ended = threading.Event()
        self.renewed = 0.0  # By the wall clock, which goes on while the machine sleeps.

    def _read(self, file: BucketPath) -> tuple[bool, dict[str, str] | None]:
        """Whether the lease is this one's, and its version."""
        try:
            content, version = file.read_version()
        except FileNotFoundError:
            return False, None
        return content.startswith(self.token), version

    def _claim(self, file: BucketPath, version: dict[str, str] | None) -> bool:
        """An ETag may depend on the content alone, so that always changes."""
        now = time.time()
        with contextlib.suppress(FileExistsError, *[FileNotFoundError] if version else []):
            file.write_bytes(b"%s %s\n" % (self.token, new_token().encode()), version or "create")
            self.renewed = now
            return True
        return False

    def acquire(self) -> None:
        seen, since, pause = None, time.monotonic(), 0.01
        for look in itertools.count():
            asked = time.monotonic()
            # A claim whose answer was lost is repeated and refused, although it has succeeded.
            is_own, version = self._read(self.file)
            if version != seen:
                seen, since = version, time.monotonic()
            if is_own or ((version is None or asked - since > SECONDS) and self._claim(self.file, version)):
                return
            if look == 15:  # After 6 s.
                logging.getLogger("funcnn").warning(
                    "waiting for the writer that holds %s. If it was killed, that takes %g s.",
                    self.file,
                    SECONDS,
                )
            time.sleep(pause := min(1.5 * pause, 1.0))

    def renew(self) -> None:
        while not self.ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                is_own, version = self._read(self.file)
                if is_own:
                    self._claim(self.file, version)

    def confirm(self) -> None:
        """If renewals have been missed, a successor may be about to take over. This makes it start to wait anew."""
        file = self.folder / self.file.name
        is_own, version = self._read(file)
        if is_own and abs(time.time() - self.renewed) > 2 * RENEWAL_SECONDS:
            is_own = self._claim(file, version) or self._read(file)[0]
        if not is_own:
            raise BucketError(
                f"{self.folder}: another writer has taken the folder over, because this one gave no sign of "
                f"life for {SECONDS:g} s. Its save was stopped."
            )

    def release(self) -> None:
        self.ended.set()
        self.folder.delete([self.file.name])


@contextlib.contextmanager
def leased(file: BucketPath) -> Iterator[BucketPath]:
    """Waits for the lock `file`, and gives its folder, guarded. Raises at the end if the lock was lost."""
    lease = _Lease(file)
    lease.acquire()
    try:
        with contextlib.suppress(RuntimeError):  # An exiting Python starts no thread. The save is still safe.
            threading.Thread(target=lease.renew, name="funcnn-lease", daemon=True).start()
        yield lease.folder
    except BaseException:
        with contextlib.suppress(OSError):
            lease.release()
        raise
    lease.release()
