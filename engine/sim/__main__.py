"""Takes `vllm serve`'s command line, and ignores the flags that mean nothing without a model."""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import uvloop
import yaml
from aiohttp import web

from ..config.engine_args import parse_number
from ..node.guard.warmgate_adapters.loader import SETTINGS_VARIABLE
from . import peers
from .adapters import Adapters
from .batching import Hardware
from .engine import Engine
from .routes import Routes
from .script import Habits

_TOKEN_BYTES = 2**18  # Of KV cache, as for a dense model of 32B.


def _parse() -> argparse.Namespace:
    usual, habits = Hardware(), Habits()
    parser = argparse.ArgumentParser(prog="sim", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("source")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name")
    parser.add_argument("--max-model-len", type=parse_number)
    parser.add_argument("--block-size", type=int, default=usual.block_tokens)
    parser.add_argument("--lora-modules", nargs="+", default=[])
    parser.add_argument("--middleware")
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--master-addr")
    parser.add_argument("--master-port", type=int)
    parser.add_argument("--reasoning-parser")
    parser.add_argument("--sim-part-tokens", type=int, default=habits.part_tokens)
    parser.add_argument("--sim-tool-rounds", type=int, default=habits.tool_rounds)
    parser.add_argument("--sim-cache-tokens", type=int, default=usual.cache_tokens)
    parser.add_argument("--sim-step-seconds", type=float, default=usual.step_seconds)
    parser.add_argument("--sim-prefill-speed", type=float, default=usual.prefill_tokens_per_second)
    parser.add_argument("--sim-pull-speed", type=float, default=usual.pull_tokens_per_second)
    parser.add_argument("--kv-transfer-config", type=json.loads, default={})
    parser.add_argument("--data-parallel-rank", type=int, default=0)
    parser.add_argument("--sim-load-seconds", type=float, default=0)
    parser.add_argument("--config", type=Path)
    words = sys.argv[1:]
    if file := parser.parse_known_args()[0].config:
        for name, value in yaml.safe_load(file.read_text()).items():
            words += [f"--{name}", *([] if value is True else value)]
    return parser.parse_known_args(words)[0]


def _meet_other_ranks(args: argparse.Namespace) -> list[socket.socket]:
    """As in vLLM, rank 0 starts only once all have come, and its /health misses one that leaves."""
    master, headless = (args.master_addr, args.master_port), args.nnodes - args.data_parallel_size
    if not args.node_rank:
        family = socket.AF_INET6 if ":" in args.master_addr else socket.AF_INET
        with socket.create_server(master, family=family) as server:
            return [server.accept()[0] for _ in range(headless)]
    if not args.headless:  # a further data-parallel rank
        return []
    while True:
        try:
            link = socket.create_connection(master)
        except OSError:
            time.sleep(0.05)
            continue
        with contextlib.suppress(OSError):
            while link.recv(1):
                link.send(b".")
        sys.exit("Rank 0 has gone.")


class _Faults:
    """The engine stands still while another rank is silent, and between two SIGUSR1."""

    def __init__(self, ranks: list[socket.socket]) -> None:
        self._ranks = ranks
        self._is_toggled = False
        self._asked_at: float | None = None
        signal.signal(signal.SIGUSR1, self._toggle)
        if ranks:
            threading.Thread(target=self._keep_in_step, daemon=True).start()

    def is_frozen(self) -> bool:
        asked_at = self._asked_at
        return self._is_toggled or (asked_at is not None and time.monotonic() - asked_at > 0.2)

    def _toggle(self, *_: object) -> None:
        self._is_toggled = not self._is_toggled

    def _keep_in_step(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._asked_at = time.monotonic()
                if not all(rank.send(b".") and rank.recv(1) for rank in self._ranks):
                    return
                self._asked_at = None
                time.sleep(0.1)


async def _serve(args: argparse.Namespace, faults: _Faults) -> None:
    tiers = args.kv_transfer_config.get("kv_connector_extra_config", {})
    hardware = Hardware(
        block_tokens=args.block_size,
        cache_tokens=args.sim_cache_tokens,
        step_seconds=args.sim_step_seconds,
        prefill_tokens_per_second=args.sim_prefill_speed,
        host_tokens=tiers.get("cpu_bytes_to_use", 0) // _TOKEN_BYTES,
        pull_tokens_per_second=args.sim_pull_speed,
    )
    engine = Engine(hardware, args.max_model_len or hardware.max_length, faults.is_frozen)
    for tier in tiers.get("secondary_tiers", ()):
        assert engine.host_tier
        await peers.listen(engine.host_tier, tier["host"], tier["port"] + args.data_parallel_rank)
    adapters = [
        json.loads(module)["name"] if module.startswith("{") else module.partition("=")[0]
        for module in args.lora_modules
    ]
    habits = Habits(bool(args.reasoning_parser), args.sim_part_tokens, args.sim_tool_rounds)
    name = args.served_model_name or args.source
    app = Routes(engine, name, adapters, bool(args.middleware), habits).app()
    if settings := os.environ.get(SETTINGS_VARIABLE):
        Adapters(settings).add_to(app)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await asyncio.sleep(args.sim_load_seconds)
    await web.TCPSite(runner, args.host, args.port, backlog=socket.SOMAXCONN).start()
    print(f"Simulating {args.source} on {args.host}:{args.port}", flush=True)
    await engine.run()


if __name__ == "__main__":
    arguments = _parse()
    print(f"Starting with: {' '.join(sys.argv[1:])}", flush=True)
    other_ranks = _meet_other_ranks(arguments) if arguments.nnodes > 1 else []
    uvloop.run(_serve(arguments, _Faults(other_ranks)))
