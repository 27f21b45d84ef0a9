"""A process of ours and all that it starts, so that nothing else is ever ended."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_MARK = "TEST_PROCESS_MARK"


def is_running(process: psutil.Process | int) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def command_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


class Family:
    """All that it starts inherits a mark, however it is re-parented."""

    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.log, self._mark = log, f"{os.getpid()}:{log}"
        # With SPT_NOENV, setting a process's title leaves its environment readable.
        env = {**os.environ, **(env or {}), _MARK: self._mark, "SPT_NOENV": "1"}
        with open(log, "wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdout=file,
                stderr=file,
                start_new_session=True,
                cwd=cwd,
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and is_running(process):
                    found.append(process)
        return found

    def kill_family(self) -> None:
        while family := self.family():
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.kill()  # Redis writes its title over the mark
        self.process.wait()
