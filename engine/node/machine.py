"""Facts about the machine that this process runs on."""

import contextlib
import os
import random
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from yarl import URL

from ..config.spec import PortRange
from ..decisions.vllm.first_start import Driver

USER_HOME_VARIABLE = "WARMGATE_USER_HOME"
GKE_DRIVER = Path("/usr/local/nvidia")
_DRIVER_PATHS = {"PATH": "bin", "LD_LIBRARY_PATH": "lib64", "LIBRARY_PATH": "lib64"}


def node_environment() -> dict[str, str]:
    """The environment that this Ray node was started with.

    A worker's own holds Ray's additions, such as an OMP_NUM_THREADS that would pass for the user's.
    """
    environment = dict(os.environ)
    with contextlib.suppress(psutil.Error):
        if raylet := _raylet():
            environment = raylet.environ()
    if home := environment.pop(USER_HOME_VARIABLE, None):
        environment["HOME"] = home
    if "jemalloc" in environment.get("LD_PRELOAD", "") and "/ray/" in environment["LD_PRELOAD"]:
        del environment["LD_PRELOAD"]  # Ray's allocator, meant for the raylet
    return with_driver_paths(environment)


def with_driver_paths(environment: Mapping[str, str]) -> dict[str, str]:
    """GKE mounts the driver in a folder of its own, and leaves it to the image to say so."""
    more = {}
    for name, folder in _DRIVER_PATHS.items() if GKE_DRIVER.is_dir() else ():
        listed = list(filter(None, environment.get(name, "").split(os.pathsep)))
        more[name] = os.pathsep.join(dict.fromkeys([*listed, str(GKE_DRIVER / folder)]))
    return {**environment, **more}


def reset_oom_score() -> None:
    """Ray makes its workers the kernel's first victims, and what they start would inherit that."""
    with contextlib.suppress(psutil.Error, OSError):
        if raylet := _raylet():
            usual = Path(f"/proc/{raylet.pid}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(usual)


def _raylet() -> psutil.Process | None:
    parent = psutil.Process(os.getppid())
    return parent if parent.name() == "raylet" else None


def available_memory() -> int:
    """Within a container's limit, where there is one."""
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):
        group = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
        for relative in (Path(group), *Path(group).parents):
            folder = Path("/sys/fs/cgroup", relative)
            if (folder / "memory.max").exists() and (
                limit := (folder / "memory.max").read_text().strip()
            ) != "max":
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                available = min(available, int(limit) - int(used["anon"]) - int(used["shmem"]))
    return available


class Card(NamedTuple):
    number: str
    uuid: str
    gib: float | None  # None for a card that shares the system's memory


def ask_driver(*fields: str) -> list[list[str]]:
    """A row for each card. None at all if the driver does not know one of the fields."""
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        env = with_driver_paths(os.environ)
        output = subprocess.check_output(query, env=env, text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[field.strip() for field in line.split(",")] for line in output.splitlines()]
    return [row for row in rows if len(row) == len(fields)]


def nvidia_cards() -> list[Card]:
    return [
        Card(number, uuid, round(int(mib) / 1024, 1) if mib.isdecimal() else None)
        for number, uuid, mib in ask_driver("index", "uuid", "memory.total")
    ]


def nvidia_driver() -> Driver:
    def highest(field: str) -> float:
        found = (re.match(r"\d+\.\d+", row[0]) for row in ask_driver(field))
        return max((float(number[0]) for number in found if number), default=0.0)

    return Driver(int(highest("driver_version")), highest("compute_cap"))


def smallest_card_gib(cards: Sequence[Card], visible: str | None) -> float | None:
    """nvidia-smi itself ignores CUDA_VISIBLE_DEVICES, which may leave out a display card."""
    if visible is not None:
        names = tuple(filter(None, visible.replace(" ", "").split(",")))
        cards = [card for card in cards if card.number in names or card.uuid.startswith(names)]
    return min((card.gib for card in cards if card.gib), default=None)


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return "lo" if address.startswith("127.") else None


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def http_url(host: str, port: int) -> str:
    return f"http://{URL.build(host=host).host_subcomponent}:{port}"


def hold_port(address: str, ports: PortRange) -> socket.socket:
    """Keeps a port from everyone but a server that sets SO_REUSEADDR, as vLLM does.

    vLLM takes many seconds to listen, and a port that was merely free could be gone by then.
    """
    numbers = range(ports.first, ports.last + 1)
    for port in random.sample(numbers, len(numbers)):
        holder = socket.socket(family_of(address))
        try:
            holder.bind((address, port))
        except OSError:
            holder.close()
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        return holder
    raise OSError(f"no port from {ports.first} to {ports.last} is free. Widen `engine_ports`")


def tree_activity(root: int) -> tuple[float, bool]:
    """The CPU seconds that a process's descendants have used, and whether one is stopped."""
    seconds, is_stopped = 0.0, False
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
                is_stopped |= process.status() == psutil.STATUS_STOPPED
    return seconds, is_stopped
