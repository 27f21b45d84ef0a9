"""The command line and the environment of one node's share of a replica."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ...routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE
from ..config.engine_args import group_flags, to_flags
from ..config.retired import modernise
from ..config.spec import ModelSpec
from ..config.vllm_options import option_name
from ..decisions.models.facts import USABLE_SHARE, Inspection
from ..decisions.vllm.adapters import adapter_environment, adapter_options
from ..decisions.vllm.host_cache import cache_environment, cache_options
from .engine_secrets import inheritable
from .find_vllm import Vllm
from .kinds import KINDS
from .sources import STAY_HOME

_GUARD_FOLDER = Path(__file__).with_name("guard")
_GUARD = "warmgate_guard.TokenGuard"
_REPLAY = "warmgate_replay.middleware.Replay"
_PRIVACY = ("warmgate_privacy.middleware.Salts", "warmgate_privacy.middleware.MediaGuard")
# Kubernetes sets VLLM_PORT=tcp://... for a Service named vllm. The others are not an engine's.
_NOT_INHERITED = ("VLLM_PORT", "VLLM_HOST_IP", "RAY_ADDRESS")


class Launch(Struct, frozen=True):
    """What the controller decides."""

    spec: ModelSpec
    inspection: Inspection
    token: str
    gpu: float  # per rank
    nodes: int  # the replica's parts. Those of different data-parallel ranks may share a node
    node_rank: int
    master_address: str
    master_port: int
    threads: int  # per rank, on a CPU
    # Not in the spec, so that a running engine is left alone when tenants come or go.
    by_priority: bool = False
    rpc_port: int = 0  # on the master, where data-parallel ranks meet
    withheld: tuple[str, ...] = ()  # the file's variables, which may be other parts' secrets

    @property
    def engine_nodes(self) -> int:
        """How many nodes one data-parallel rank spans."""
        return self.nodes // self.spec.data_parallel

    @property
    def is_headless(self) -> bool:
        return self.node_rank % self.engine_nodes != 0


class Site(Struct, frozen=True):
    """What only the node knows."""

    address: str
    interface: str | None
    port: int
    cards: tuple[str, ...]
    vllm: Vllm
    environment: Mapping[str, str]
    is_offline: bool = False  # the hub does not answer, and this node's cache has the model
    scratch: str = ""  # a folder for the engine, which is removed when it ends
    has_kernels: bool = True  # FlashInfer's, or a way to build them
    cache_port: int = 0  # None is held for an engine that spans nodes, where vLLM takes no peers.


def _on_cpu(launch: Launch, site: Site) -> bool:
    return KINDS[launch.spec.engine].is_on_cpu(launch.gpu, site.vllm)


def command(launch: Launch, site: Site, flags: Sequence[str] | None = None) -> list[str]:
    """`flags` take the place of the model's own, which may hold secrets."""
    spec = launch.spec
    flags = modernise(spec.flags if flags is None else flags, site.vllm.version)[0]
    kind, on_cpu = KINDS[spec.engine], _on_cpu(launch, site)
    defaults = kind.options(spec, launch.inspection.facts, on_cpu, site.environment)
    if "enable_prompt_tokens_details" not in spec.options:
        defaults["enable_prompt_tokens_details"] = True
    if launch.by_priority and "scheduling_policy" not in spec.options:
        defaults["scheduling_policy"] = "priority"
    defaults |= adapter_options(spec)
    ours: dict[str, object] = {"served_model_name": spec.name}
    if 0 < launch.gpu < 1:
        ours["gpu_memory_utilization"] = round(launch.gpu * USABLE_SHARE, 4)
    ours |= _parallelism(launch, site)
    # vLLM adds the data-parallel rank to the port that it is given.
    first_port = site.cache_port - launch.node_rank if site.cache_port else None
    ours |= cache_options(spec, site.address, first_port)
    if launch.is_headless:
        ours["headless"] = True
        groups = (g for g in group_flags(flags) if option_name(g[0]) != "api_server_count")
        flags = [word for group in groups for word in group]  # vLLM refuses the two together
    else:
        # The last middleware is the outermost, so the user's own is guarded too.
        ours |= {"host": site.address, "port": site.port, "middleware": _GUARD}
    program = kind.program(site.vllm)
    inner = [] if launch.is_headless else to_flags({"middleware": [_REPLAY, *_PRIVACY]})
    return [*program, "serve", spec.source, *to_flags(defaults), *flags, *inner, *to_flags(ours)]


def _parallelism(launch: Launch, site: Site) -> dict[str, object]:
    spec, options = launch.spec, dict[str, object]()
    if spec.ranks > spec.data_parallel:
        options["tensor_parallel_size"] = spec.tensor_parallel
        options["pipeline_parallel_size"] = spec.pipeline_parallel
        options["distributed_executor_backend"] = "mp"
    if spec.data_parallel > 1:
        # Given its rank, each has a server of its own, and vLLM leaves the balancing to us.
        options["data_parallel_size"] = spec.data_parallel
        options["data_parallel_rank"] = launch.node_rank // launch.engine_nodes
        options["data_parallel_address"] = launch.master_address
        options["data_parallel_rpc_port"] = launch.rpc_port
    if launch.engine_nodes > 1:
        options |= {"nnodes": launch.nodes, "node_rank": launch.node_rank}
        options |= {"master_addr": launch.master_address, "master_port": launch.master_port}
        if _on_cpu(launch, site) and (here := spec.ranks // launch.nodes) > 1:
            # vLLM tells which ranks share a node by counting its devices, and a CPU counts as one.
            options["device_ids"] = ",".join(map(str, range(here)))
    return options


def environment(launch: Launch, site: Site) -> dict[str, str]:
    spec = launch.spec
    defaults = {"PYTHONUNBUFFERED": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "75"}
    defaults |= KINDS[spec.engine].environment(spec, _on_cpu(launch, site), launch.threads)
    if not site.has_kernels:  # before 0.35, vLLM dies of that where it could fall back
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if site.is_offline:
        defaults["HF_HUB_OFFLINE"] = "1"  # or vLLM would retry the hub for minutes
    if site.interface:
        defaults |= {"GLOO_SOCKET_IFNAME": site.interface}
        defaults |= {"NCCL_SOCKET_IFNAME": f"={site.interface}"}  # without =, it is a prefix
    inherited = inheritable(site.environment, launch.withheld)
    inherited = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    merged = defaults | inherited | STAY_HOME | spec.env_on(site.environment)
    copies = site.scratch if launch.nodes == 1 else ""
    merged |= adapter_environment(spec, launch.inspection.facts, copies)
    merged |= cache_environment(spec, launch.token)
    merged["VLLM_USE_RUST_FRONTEND"] = "0"  # That server takes no middleware, so it has no guard.
    merged["VLLM_HOST_IP"] = site.address
    merged["CUDA_VISIBLE_DEVICES"] = ",".join(site.cards)
    merged[CLUSTER_TOKEN_VARIABLE] = launch.token
    if not merged.get("VLLM_PORT", "0").isdecimal():
        del merged["VLLM_PORT"]
    merged["PYTHONPATH"] = _joined(merged.get("PYTHONPATH"), str(_GUARD_FOLDER))
    if site.vllm.path:  # vLLM runs tools of its own environment, such as ninja
        merged["PATH"] = _joined(str(Path(site.vllm.path).parent), merged.get("PATH"))
    return merged


def _joined(*folders: str | None) -> str:
    return os.pathsep.join(filter(None, folders))
