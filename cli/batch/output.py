"""The output file, which is also the only memory of earlier runs."""

import contextlib
import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..failure import BadUsage, Failure
from . import records
from .records import Error, Record, Response
from .worklist import Worklist


class Output:
    """While it is open, no other run can have it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.succeeded = self.failed = 0
        self._trouble: Failure | None = None
        try:
            if path.exists() and not path.is_file():
                raise BadUsage(f"{path} is not a plain file. Give -o a file's name.")
            self._file = _open_locked(path)
        except BlockingIOError:
            raise Failure(f"Another run is writing {path}. Wait for it, or end it.") from None
        except OSError as error:
            problem = f"{path} cannot be written: {error.strerror}"
            raise BadUsage(f"{problem}. Give -o another file.") from None

    def close(self) -> None:
        with self._file, self._writing():
            os.fsync(self._file.fileno())

    def resume(self, worklist: Worklist, retry_failed: bool) -> None:
        """Nothing changes until every line has proved to be an answer to this input."""
        end, last, has_outdated = 0, b"\n", False
        with self._writing():
            for number, line in enumerate(self._lines(), 1):
                if record := records.decode(line):
                    has_outdated |= not self._take(record, number, worklist, retry_failed)
                elif records.is_cut_off(line):
                    break
                elif line.strip():
                    raise self._foreign(number, "is not a line that `warmgate batch` wrote")
                end, last = end + len(line), line
            self._file.truncate(end)
            if not last.endswith(b"\n"):
                self._file.write(b"\n")
            if has_outdated:
                self._drop_outdated(worklist, retry_failed)

    def write(self, custom_id: str, digest: str, result: Response | Error) -> None:
        if self._trouble:  # A line after a partial one would spoil both.
            raise self._trouble
        rest = memoryview(records.encode(custom_id, digest, result))
        with self._writing():
            while rest:
                rest = rest[self._file.write(rest) :]
        self._count(isinstance(result, Error) or result.status_code >= 300)

    def _count(self, has_failed: bool) -> None:
        self.failed += has_failed
        self.succeeded += not has_failed

    def _take(self, record: Record, number: int, worklist: Worklist, retry_failed: bool) -> bool:
        """False if its request is to be sent again."""
        name = f"the custom_id {record.custom_id[:100]!r}"
        if not (found := worklist.find(record.custom_id)):
            raise self._foreign(number, f"answers {name}, which the input does not have")
        if _is_outdated(record, worklist, retry_failed):
            return False
        if found[1] != record.digest:
            problem = f"answers another request for {name} than line {found[0]} of the input"
            raise self._foreign(number, problem)
        if not worklist.mark_answered(found[0]):
            raise self._foreign(number, f"answers {name} a second time")
        self._count(record.has_failed)
        return True

    def _foreign(self, number: int, problem: str) -> BadUsage:
        return BadUsage(
            f"{self.path}:{number} {problem}, so the file is left as it is. "
            "Give -o another file, or delete that line if this is the right one."
        )

    def _lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _drop_outdated(self, worklist: Worklist, retry_failed: bool) -> None:
        """A locked copy takes the file's place, so a kill leaves one of the two whole."""
        path = self.path.resolve()
        draft = path.with_name(f".{path.name}.warmgate-draft")
        draft.unlink(missing_ok=True)  # A killed run may have left one.
        with contextlib.ExitStack() as unless_done:
            new = unless_done.enter_context(_open_locked(draft))
            unless_done.callback(draft.unlink, missing_ok=True)
            shutil.copymode(path, draft)
            with open(new.fileno(), "ab", closefd=False) as copy:
                for line in self._lines():
                    record = records.decode(line)
                    if record and not _is_outdated(record, worklist, retry_failed):
                        copy.write(line)
            os.fsync(new.fileno())
            draft.replace(path)
            unless_done.pop_all()
        self._file.close()
        self._file = new

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._trouble = Failure(
                f"{self.path} cannot be written: {error.strerror}. "
                "Mend that, and run the same command again to go on."
            )
            raise self._trouble from None


def _is_outdated(record: Record, worklist: Worklist, retry_failed: bool) -> bool:
    """A failure no longer counts once its line in the input has been mended."""
    if not record.has_failed:
        return False
    found = worklist.find(record.custom_id)
    return retry_failed or bool(found and found[1] != record.digest)


def _open_locked(path: Path) -> io.FileIO:
    while True:
        with contextlib.ExitStack() as unless_locked:
            file = unless_locked.enter_context(io.FileIO(path, "a+"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file before the lock was ours.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                unless_locked.pop_all()
                return file
