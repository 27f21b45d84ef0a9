"""Ray on namespace hosts. Its GPUs are declared, and it contacts nothing outside."""

import os
import sys
from pathlib import Path

from .family import Family, command_of
from .hosts import Host

BIN = Path(sys.executable).parent
# `ray start` takes any raylet on the machine with the same address and port for its own.
RAY_PORT = 6400 + os.getpid() % 900


def ray_environment(home: Path) -> dict[str, str]:
    # With this file in its home, Ray does not ask the cloud metadata address where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "0123456789abcdef",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def beside_raylet(host: Host, home: Path) -> list[str]:
    """A command prefix: on the host, with a /tmp/ray of its own as on a machine of its own."""
    script = 'mkdir -p /tmp/ray "$0" && mount --bind "$0" /tmp/ray && exec "$@"'
    return [*host.prefix, "sh", "-c", script, str(home / f"ray-{host.address}")]


def ray_start(host: Host, head: Host, cpus: int, gpus: int, programs: Path = BIN) -> list[str]:
    line = f"start --block --node-ip-address {host.address} --num-cpus {cpus} --num-gpus {gpus}"
    line += " --include-log-monitor=false"  # nothing is sent to a driver, and it polls all the time
    role = f"--address {head.address}:{RAY_PORT}"
    if host is head:
        role = f"--head --port {RAY_PORT} --include-dashboard=false"
    return [str(programs / "ray"), *f"{line} --object-store-memory 80000000 {role}".split()]


def warmgates_processes(rays: list[Family]) -> list[str]:
    commands = (command_of(process) for ray in rays for process in ray.family())
    words = ("-m warmgate.", "keeper.py", "vllm")
    return [command for command in commands if any(word in command for word in words)]
