"""The Ray actor on every node: it reports on the node, keeps its gateway, and reads its logs."""

import contextlib
import importlib.metadata
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import ray
from msgspec import Struct
from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..config.variables import conceal
from ..decisions.vllm.first_start import refusal, warnings
from ..decisions.vllm.versions import version_problem
from . import machine
from .find_vllm import Vllm, find_vllm, lacks_package
from .kept_process import KeptProcess, tail
from .node_probe import ACTOR_PROTOCOL
from .paths import log_folder
from .sources import has_weights, inspect_models, start_download
from .storage import storage_problems
from .toolchain import find_toolchain

_GATEWAY_GRACE_SECONDS = 3600  # it keeps to gateway.limits.drain_seconds by itself
_GATEWAY_RESTART_SECONDS = 1.0


class GatewayOrder(Struct, frozen=True):
    controller: str
    host: str
    port: int
    no_auth: bool
    secrets: dict[str, str]  # for its environment
    control_port: int
    tenants_only: bool = False


class NodeQuestion(Struct, frozen=True):
    specs: tuple[ModelSpec, ...]
    gateway: GatewayOrder | None
    control_port: int = 0  # which names the folder of logs


class NodeReport(Struct, frozen=True):
    vllm: dict[str, Vllm]  # by model
    cards_seen: int
    card_gib: float | None  # of the smallest that Ray may use
    cores: int
    memory: int
    gateway_pid: int | None
    gateway_problem: str
    gateway_seconds: float  # since it was started
    storage_problems: list[str] = []
    cached: list[str] = []  # of the models that come and go, those whose weights are here
    release: str = ""  # This and the protocol are of the code that the actor runs.
    protocol: int = 0
    shared_memory: int | None = None  # The size of /dev/shm.


class NodeActor:
    def __init__(self) -> None:
        machine.reset_oom_score()
        self._environment = machine.node_environment()
        # Ray adds the controller's folder to the path, and a clone there may be of another release.
        path = [one for one in sys.path if not os.path.exists(os.path.join(one, "pyproject.toml"))]
        self._release = next(
            iter(importlib.metadata.distributions(name="warmgate", path=path))
        ).version
        self._cards = machine.nvidia_cards()
        self._driver = machine.nvidia_driver()
        self._order: GatewayOrder | None = None
        self._gateway: KeptProcess | None = None
        self._gateway_problem = ""
        self._gateway_started = 0.0
        self._downloads: dict[str, KeptProcess] = {}
        threading.Thread(target=self._keep_gateway, daemon=True).start()

    def poll(self, question_json: str) -> str:
        question = msgspec.json.decode(question_json, type=NodeQuestion)
        self._order = question.gateway
        found: dict[tuple[str | None, str | None], Vllm] = {}
        vllm, cached = {}, []
        for spec in question.specs:
            env = self._environment | spec.env_on(self._environment)
            if unset := spec.unset_on(self._environment):
                vllm[spec.name] = Vllm(problem=next(iter(unset.values())))
            elif spec.loads_weights:
                if (key := (spec.executable, env.get("PATH"))) not in found:
                    found[key] = find_vllm(spec.executable, env)
                vllm[spec.name] = self._examined(found[key], spec, env)
                if spec.scaling.min < spec.scaling.max and has_weights(spec, env):
                    cached.append(spec.name)
        gateway, port = self._gateway, question.control_port
        report = NodeReport(
            vllm,
            len(self._cards),
            machine.smallest_card_gib(self._cards, self._environment.get("CUDA_VISIBLE_DEVICES")),
            len(os.sched_getaffinity(0)),
            machine.available_memory(),
            gateway.pid if gateway else None,
            self._gateway_problem,
            time.monotonic() - self._gateway_started if gateway else 0.0,
            storage_problems(log_folder(port, self._environment) if port else None),
            cached,
            self._release,
            ACTOR_PROTOCOL,
            shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0,
        )
        return msgspec.json.encode(report).decode()

    def inspect(self, specs_json: str) -> str:
        specs = msgspec.json.decode(specs_json, type=list[ModelSpec])
        return msgspec.json.encode(inspect_models(specs, self._environment)).decode()

    def download(self, spec_json: str, control_port: int) -> str | None:
        """None while it runs, and then what went wrong, if anything."""
        if spec_json not in self._downloads:
            spec = msgspec.json.decode(spec_json, type=ModelSpec)
            log = log_folder(control_port, self._environment) / f"download.{spec.weights}.log"
            self._downloads[spec_json] = start_download(spec, self._environment, log)
        download = self._downloads[spec_json]
        if (status := download.wait()) is None:
            return None
        if not status:
            return ""  # and it stays so, while other nodes are still at theirs
        del self._downloads[spec_json]
        return download.how_it_ended()

    def read_log(self, path: str, lines: int) -> str:
        return tail(Path(path), lines)

    def _examined(self, vllm: Vllm, spec: ModelSpec, env: dict[str, str]) -> Vllm:
        if problem := version_problem(vllm.version, spec):
            return replace(vllm, problem=problem)
        if spec.host_cache and lacks_package(vllm, "nixl"):
            fix = "Run `warmgate install-vllm`, or install it beside your own vLLM"
            return replace(vllm, problem=f"`host_cache` needs the package nixl. {fix}")
        if not (self._cards and vllm.is_gpu_build):
            return vllm
        tools = find_toolchain(vllm, env)
        masks = spec.masks_on(self._environment)
        doubts = tuple(conceal(text, masks) for text in warnings(self._driver, tools, spec.options))
        problem = refusal(self._driver, tools)
        return replace(vllm, problem=problem, warnings=doubts, lacks_nvcc=not tools.has_nvcc)

    def await_end(self, keeper_pid: int) -> None:
        """A keeper ends once its engine's processes and shared memory are gone."""
        with contextlib.suppress(psutil.Error):
            keeper = psutil.Process(keeper_pid)
            while "keeper.py" in " ".join(keeper.cmdline()):
                time.sleep(0.05)

    def stop(self) -> None:
        self._order = None
        for process in (*self._downloads.values(), self._gateway):
            if process:
                process.stop()

    def _keep_gateway(self) -> None:
        """Here and not in the controller, so that it goes on while the controller is away."""
        while True:
            if (order := self._order) is None:
                time.sleep(0.05)
                continue
            try:
                self._gateway = gateway = self._start_gateway(order)
            except OSError as error:
                self._gateway_problem = f"its gateway cannot be started: {error}"
                time.sleep(_GATEWAY_RESTART_SECONDS)
                continue
            self._gateway_started = started = time.monotonic()
            while self._order == order and gateway.wait(0.1) is None:
                if time.monotonic() - started > 5:
                    self._gateway_problem = ""
            if gateway.wait() is not None and self._order == order:
                self._gateway_problem = f"its gateway {gateway.how_it_ended()}"
                time.sleep(max(0.0, started + _GATEWAY_RESTART_SECONDS - time.monotonic()))
            gateway.stop()

    def _start_gateway(self, order: GatewayOrder) -> KeptProcess:
        host = order.host
        if host not in ("0.0.0.0", "::", "localhost") and machine.interface_of(host) is None:
            host = ray.util.get_node_ip_address()  # the address given is another node's
        command = [sys.executable, "-P", "-m", "warmgate.cli", "gateway"]
        command += ["--controller", order.controller, "--host", host, "--port", str(order.port)]
        command += ["--no-auth"] * order.no_auth + ["--tenants-only"] * order.tenants_only
        environment = {**self._environment, **order.secrets}
        environment.pop("RAY_AUTH_TOKEN", None)
        node = ray.get_runtime_context().get_node_id()
        folder = log_folder(order.control_port, self._environment)
        log = folder / f"gateway.{ray.util.get_node_ip_address()}.{order.port or node[:8]}.log"
        return KeptProcess(command, environment, log, grace=_GATEWAY_GRACE_SECONDS)
