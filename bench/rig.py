"""Starts gateways and engines as processes on loopback, and measures what they use."""

import asyncio
import contextlib
import os
import resource
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp
import psutil

MODEL = "bench"
CHAT = "/v1/chat/completions"

_RUST = (
    "--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics} "
    "--worker-urls {upstreams} --log-level error --policy cache_aware"
)
_WARMGATE = Path(sys.executable).with_name("warmgate")
_OURS = f"{_WARMGATE} proxy --port {{port}} --upstream {{upstream_list}}"
COMMANDS = {
    "warmgate": _OURS + " --peer {peers}",
    "round-robin": _OURS + " --policy round-robin",
    "vllm-router": f"vllm-router {_RUST}",
    # Its load poll and warm-up are shortened, since benchmarks run faster than life.
    "smg": f"smg launch {_RUST} --backend vllm --disable-tokenizer-autoload "
    "--load-monitor-interval 1 --worker-warmup-secs 6",
}


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def session() -> aiohttp.ClientSession:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"Content-Type": "application/json"}
    )


@contextlib.contextmanager
def running(command: Sequence[str], **env: str) -> Iterator[psutil.Process]:
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            yield psutil.Process(child.pid)
        finally:
            log.seek(0)
            output = log.read().decode(errors="replace")
            if child.poll() or "Traceback" in output:
                print(f"{command[0]}: {output[-3000:]}", file=sys.stderr)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


@contextlib.contextmanager
def gateways(
    name: str, count: int, upstreams: Sequence[str], *flags: str, **env: str
) -> Iterator[tuple[list[str], list[psutil.Process]]]:
    """`name` is a key of COMMANDS, or the path of another version's `warmgate`."""
    command = COMMANDS.get(name) or COMMANDS["warmgate"].replace(str(_WARMGATE), name)
    ports, token = free_ports(2 * count), secrets.token_hex(16)
    urls = [url(port) for port in ports[:count]]
    lists = {"upstreams": " ".join(upstreams), "upstream_list": ",".join(upstreams)}
    with contextlib.ExitStack() as stack:
        processes = []
        for port, metrics in zip(ports[:count], ports[count:], strict=True):
            line = command.format(port=port, metrics=metrics, peers=",".join(urls), **lists)
            started = running([*shlex.split(line), *flags], WARMGATE_CLUSTER_TOKEN=token, **env)
            processes.append(stack.enter_context(started))
        yield urls, processes


async def until_serving(client: aiohttp.ClientSession, urls: Sequence[str]) -> None:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    async with asyncio.timeout(60):
        for base in urls:
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with client.post(base + CHAT, json=body | {"stream": True}) as reply:
                        if b"[DONE]" in await reply.read():
                            break
                await asyncio.sleep(0.1)


def _family(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    return [one for root in processes for one in (root, *root.children(recursive=True))]


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """By the scheduler's own count, which is finer than the ticks that `ps` shows."""
    threads = (t for one in _family(processes) for t in Path(f"/proc/{one.pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(processes: Sequence[psutil.Process]) -> float:
    return sum(one.memory_info().rss for one in _family(processes)) / 2**20
