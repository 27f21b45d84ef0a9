"""The owner's end of `keeper.py`."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from .keeper import MASKS_VARIABLE

_KEEPER = Path(__file__).with_name("keeper.py")
_TAIL_BYTES = 8 * 2**20


class KeptProcess:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        *,
        grace: float = 2.0,
        scratch: Path | None = None,
        masks: Mapping[str, str] | None = None,
    ) -> None:
        """`masks`: by secret, what the log is to show in its place."""
        self.log = log
        self._status: int | None = None
        self._lock = threading.Lock()
        self._unlogged = b""
        with contextlib.suppress(OSError):
            log.touch(0o600)
        self._socket, theirs = socket.socketpair()
        with theirs:
            keeper = [sys.executable, "-P", str(_KEEPER), str(log), str(grace), str(scratch or "")]
            subprocess.run(
                [*keeper, *command],
                env={**environment, MASKS_VARIABLE: json.dumps(masks or {})},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._lines = self._socket.makefile("rb", buffering=0)
        self.keeper_pid, self.pid = map(int, self._lines.readline().split() or (0, 0))

    def wait(self, seconds: float | None = 0) -> int | None:
        """The exit status, once nothing of the process is left."""
        if self._status is None and select.select([self._socket], [], [], seconds)[0]:
            with self._lock:
                if self._status is None:
                    if not (line := self._lines.readline()) and self.keeper_pid:
                        with contextlib.suppress(OSError):  # the keeper itself was killed
                            os.killpg(self.keeper_pid, signal.SIGKILL)
                    self._unlogged = self._lines.readall()
                    self._status = int(line or -signal.SIGKILL)
        return self._status

    def tail(self, lines: int) -> str:
        """Once it has ended, even if its log could not be written."""
        unlogged = self._unlogged.decode(errors="replace").splitlines()
        return "\n".join(unlogged[-lines:]) or tail(self.log, lines)

    def how_it_ended(self) -> str:
        return f"{describe_exit(self._status or 0)}: {self.tail(1)}"

    def stop(self, seconds: float | None = None) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self.wait(seconds)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), either by hand or because memory ran out"
    if status == -signal.SIGBUS:
        return "was ended by a bus error (SIGBUS), which happens when /dev/shm is full"
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def tail(path: Path, lines: int) -> str:
    """Nothing, of a file that cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - min(_TAIL_BYTES, 2000 * lines + 8000)))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    return ""
