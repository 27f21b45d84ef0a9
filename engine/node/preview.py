"""The commands that `plan` shows: the real ones, but for secrets and what only a node can say."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ..config.equal_file import without_secrets
from ..config.spec import ModelSpec, PortRange
from ..decisions.models.facts import Inspection
from ..decisions.placing.cluster import NodeState, Part
from .find_vllm import Vllm
from .launch import Launch, Site, command


def planned_commands(
    spec: ModelSpec,
    inspection: Inspection,
    parts: Sequence[Part],
    nodes: Mapping[str, NodeState],
    has_tenants: bool = False,
) -> list[list[str]]:
    """A node's name stands for its address, and the ports are examples."""
    port, ports_taken = PortRange().first, Counter({parts[0].node: 2})
    commands = []
    for rank, part in enumerate(parts):
        launch = Launch(
            spec=spec,
            inspection=inspection,
            token="",
            gpu=part.gpus / part.ranks,
            nodes=len(parts),
            node_rank=rank,
            master_address=parts[0].node,
            master_port=port,
            threads=1,
            by_priority=has_tenants,
            rpc_port=port + 1,
        )
        vllm = Vllm(spec.executable or "vllm", nodes[part.node].engines.get(spec.name, ""))
        site = Site(part.node, None, port + ports_taken[part.node], (), vllm, {})
        ports_taken[part.node] += 1
        if spec.host_cache and launch.engine_nodes == 1:
            site = replace(site, cache_port=site.port + 1)
            ports_taken[part.node] += 1
        commands.append(without_secrets(command(launch, site, spec.flags_with({}))))
    return commands
