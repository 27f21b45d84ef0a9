"""The Ray actor that owns one node's share of a replica: one `vllm serve` process.

Its arguments and results are JSON text, which any version of Python and of warmgate can read.
"""

import contextlib
import os
import secrets
import signal
import socket
import tempfile
import threading
from pathlib import Path

import msgspec
import ray
from msgspec import Struct
from msgspec.structs import replace

from ..config.spec import PortRange
from ..config.variables import conceal
from ..decisions.fleet.health import Vitals
from ..decisions.vllm.remedies import NEIGHBOUR_LEFT, find_remedy
from . import launch as launching
from .engine_secrets import hide_secrets
from .find_vllm import find_vllm
from .kept_process import KeptProcess, describe_exit
from .kinds import KINDS, EngineKind
from .last_lines import last_lines, telling_lines
from .launch import Launch, Site
from .machine import hold_port, interface_of, node_environment, reset_oom_score, tree_activity
from .node_probe import ACTOR_PROTOCOL
from .paths import log_folder
from .readiness import EngineFault, Probe
from .sources import inspect_models, start_download
from .toolchain import find_toolchain

_LOGS_KEPT = 2


class Allocation(Struct, frozen=True):
    """What the actor got from its node."""

    address: str
    port: int
    master_port: int
    cards: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    card_indexes: tuple[int, ...]  # as Ray counts them
    log: str
    actor_pid: int
    rpc_port: int = 0
    cache_port: int = 0


class Setup(Struct, frozen=True):
    record: str  # the controller's own note, for the next controller
    log_name: str
    run: str
    control_port: int
    ports: PortRange
    is_master: bool  # of an engine that spans nodes
    needs_rpc_port: bool = False  # as the first data-parallel rank
    needs_cache_port: bool = False


class RankReport(Struct, frozen=True):
    downloading: bool = False
    ready: bool = False
    problem: str = ""  # with the last lines of its log
    summary: str = ""  # the problem without them
    is_certain: bool = False  # the problem was the engine's own doing
    pid: int | None = None
    keeper_pid: int | None = None
    route: str = ""  # one that it has answered
    warning: str = ""  # of what its engine serves without
    protocol: int = 0


class RankActor:
    def __init__(self) -> None:
        reset_oom_score()
        self._environment = node_environment()
        self._record = self._tokens = ""
        self._given: Allocation | None = None
        self._held: list[socket.socket] = []
        self._download: KeptProcess | None = None
        self._engine: KeptProcess | None = None
        self._probe: Probe | None = None
        self._masks: dict[str, str] = {}
        self._ready = False
        self._route = self._fault = self._warning = ""

    def prepare(self, setup_json: str) -> str:
        setup = msgspec.json.decode(setup_json, type=Setup)
        address = ray.util.get_node_ip_address()
        port = self._hold_port(address, setup.ports)
        master_port = self._hold_port(address, setup.ports) if setup.is_master else port
        rpc_port = self._hold_port(address, setup.ports) if setup.needs_rpc_port else port
        cache_port = self._hold_port(address, setup.ports) if setup.needs_cache_port else 0
        cards = tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))
        visible = self._environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        indexes = tuple(visible.index(card) if card in visible else int(card) for card in cards)
        folder = log_folder(setup.control_port, self._environment)
        with contextlib.suppress(OSError):  # the node's actor reports a folder that is no good
            older = sorted(folder.glob(f"{setup.log_name}.*.log"), key=os.path.getmtime)[::-1]
            for path in older[_LOGS_KEPT - 1 :]:
                path.unlink(missing_ok=True)
        log = str(folder / f"{setup.log_name}.{setup.run}.log")
        self._record = setup.record
        self._given = Allocation(
            address, port, master_port, cards, indexes, log, os.getpid(), rpc_port, cache_port
        )
        return msgspec.json.encode(self._given).decode()

    def describe(self) -> list[str]:
        """For a controller that adopts it. Empty unless its engine has been started."""
        allocation = msgspec.json.encode(self._given).decode()
        return [self._record, allocation, self._tokens] if self._engine else []

    def download(self, launch_json: str) -> None:
        """Beside the engine's start, which waits on the hub cache's own locks."""
        launch = msgspec.json.decode(launch_json, type=Launch)
        assert self._given
        if launch.spec.loads_weights:
            self._download = start_download(launch.spec, self._environment, Path(self._given.log))

    def start(self, launch_json: str) -> None:
        launch, given = msgspec.json.decode(launch_json, type=Launch), self._given
        assert given
        self._tokens = launch.token
        spec, env = launch.spec, self._environment
        vllm = find_vllm(spec.executable, own_env := env | spec.env_on(env))
        interface = interface_of(given.address)
        # What another node found, maybe long ago, need not hold here and now.
        is_offline = launch.inspection.offline and inspect_models([spec], env)[spec.name].offline
        # For secret options and copies of adapters. It is made when the first of them is.
        scratch = Path(tempfile.gettempdir(), f"warmgate-{secrets.token_hex(8)}")
        found = (
            is_offline,
            str(scratch),
            find_toolchain(vllm, own_env).has_kernels,
            given.cache_port,
        )
        site = Site(given.address, interface, given.port, given.cards, vllm, env, *found)
        command, environment = launching.command(launch, site), launching.environment(launch, site)
        command = hide_secrets(command, spec, scratch)
        # Asked to end, vLLM would close what is left of its answers as if they were whole.
        self._masks = spec.masks_on(env)
        self._engine = KeptProcess(
            command, environment, Path(given.log), grace=0, scratch=scratch, masks=self._masks
        )
        if launch.is_headless:
            self._ready = True  # its engine cannot produce anything without it
        else:
            token = launch.token.partition(",")[0]
            self._probe = Probe((given.address, given.port), token, spec.name)
            threading.Thread(
                target=self._await_ready, args=[self._probe, KINDS[spec.engine]], daemon=True
            ).start()

    def poll(self) -> str:
        engine, summary, problem, status = self._engine, self._fault, "", None
        if engine and (status := engine.wait()) is not None:
            summary = describe_exit(status)
        is_certain = status != -signal.SIGKILL
        if engine and summary:
            log = engine.tail(400)
            problem = f"{summary}. Its last lines:\n{last_lines(log)}"
            if is_certain and not self._route and (found := find_remedy(telling_lines(log))):
                line, remedy = found
                problem, is_certain = f"{summary}:\n  {line}\n{remedy}", remedy != NEIGHBOUR_LEFT
        report = RankReport(
            downloading=self._download is not None and self._download.wait() is None,
            ready=self._ready,
            problem=problem,
            summary=summary,
            is_certain=is_certain,
            route=self._route,
            warning=self._warning,
            protocol=ACTOR_PROTOCOL,
            pid=engine.pid if engine else None,
            keeper_pid=engine.keeper_pid if engine else None,
        )
        return msgspec.json.encode(report).decode()

    def requests(self) -> int:
        """Those that the engine has, whoever sent them. One too busy to say has some."""
        if self._probe is None:
            return 0
        is_prompt, reading = self._probe.counters.ask_again(1), self._probe.counters.answer
        return max(reading.unowned if reading else 0, int(not is_prompt))

    def vitals(self) -> str:
        assert self._engine
        vitals = Vitals(*tree_activity(self._engine.keeper_pid))
        if probe := self._probe:
            is_slow, reading = not probe.counters.ask_again(1), probe.counters.answer
            progress, answered = reading.progress if reading else None, probe.keep_trying()
            vitals = replace(vitals, progress=progress, has_answered=answered, is_slow=is_slow)
        return msgspec.json.encode(vitals).decode()

    def stop(self) -> None:
        for process in (self._download, self._engine):
            if process:
                process.stop()

    def _hold_port(self, address: str, ports: PortRange) -> int:
        self._held.append(hold_port(address, ports))
        return int(self._held[-1].getsockname()[1])

    def _await_ready(self, probe: Probe, kind: EngineKind) -> None:
        assert self._engine
        while self._engine.wait(0.1) is None:
            try:
                with contextlib.suppress(OSError):
                    self._route = probe.check_ready()
                    self._warning = conceal(probe.warning(kind.report_paths), self._masks)
                    self._ready = True
                    return
            except EngineFault as fault:
                self._fault = conceal(
                    f"started, but its first request failed: {fault}", self._masks
                )
                return
