"""What the controller shows of itself: its status and its metrics. Reasons become text here."""

from prometheus_client import generate_latest

from ...routing.protocol.status import (
    ModelStatus,
    NodeStatus,
    PartStatus,
    ReplicaStatus,
    Status,
    total,
)
from .controller import Controller
from .gateways import GatewayLink
from .model import Model
from .nodes import LiveNode
from .replica import Replica
from .states import Cause, ModelState, ReplicaState

_GATEWAY_OVERDUE_SECONDS = 20
_SOON = (Cause.GETS_ROOM, Cause.DOWNLOADING_FIRST)
_LACKING = (Cause.NO_ROOM, Cause.MAY_LACK_ROOM, Cause.OLD_STOPS_FIRST)


def metrics_page(controller: Controller) -> bytes:
    metrics = controller.metrics
    for gauge in (metrics.replicas, metrics.wanted, metrics.stopped):
        gauge.clear()
    for name, model in controller.models.items():
        states = [replica.state.shown for replica in model.replicas]
        for state in {state.shown for state in ReplicaState} - {ReplicaState.STOPPED}:
            metrics.replicas.labels(name, state).set(states.count(state))
        metrics.wanted.labels(name).set(model.count)
        metrics.stopped.labels(name).set(model.is_stopped)
        # A series that starts at 1 would show no increase.
        metrics.failures.labels(name)
        metrics.time_to_ready.labels(name)
    metrics.valid.set(controller.file.is_valid)
    return generate_latest(metrics.registry)


def status(controller: Controller) -> Status:
    links, nodes, own = list(controller.gateways.links.values()), [], controller.ray.address
    for node in sorted(controller.nodes.by_name.values(), key=lambda node: not node.info.alive):
        if link := next((link for link in links if _is_on(link, node, own)), None):
            links.remove(link)
        nodes.append(_node(controller, node, link))
    for link in links:
        nodes.append(
            NodeStatus(link.remote, _url(controller, link), link.report.ready, "", link.remote)
        )
    replicas = [_replica(controller, replica) for replica in controller.reconciler.replicas]
    models = [_model(controller, model) for model in controller.models.values()]
    models += [ModelStatus(one.name, "hosted", "", 0, 0) for one in controller.config.hosted]
    figures = total([replica.figures for replica in replicas])
    return Status(nodes, replicas, controller.warnings(), models, figures)


def _url(controller: Controller, link: GatewayLink) -> str:
    url = link.url(controller.ray.address)
    return url.replace("http:", "https:", 1) if controller.config.gateway.tls else url


def _is_on(link: GatewayLink, node: LiveNode, own_address: str) -> bool:
    if node.report and node.report.gateway_pid:
        return link.report.pid == node.report.gateway_pid and link.remote == node.info.address
    remote = own_address if link.remote in ("127.0.0.1", "::1") else link.remote
    return remote == node.info.address


def _why_no_gateway(controller: Controller, node: LiveNode) -> str:
    assert node.report
    seconds = min(node.report.gateway_seconds, controller.clock.now() - controller.started)
    if node.report.gateway_problem or seconds < _GATEWAY_OVERDUE_SECONDS:
        return node.report.gateway_problem
    where = f"{controller.ray.address} port {controller.options.control_port}"
    return f"its gateway runs, but does not reach the controller at {where}. Open that port"


def _node(controller: Controller, node: LiveNode, link: GatewayLink | None) -> NodeStatus:
    return NodeStatus(
        name=node.name,
        gateway=_url(controller, link) if link else None,
        ready=bool(link and link.report.ready),
        reason=str(node.problem or ("" if link else _why_no_gateway(controller, node))),
        address=node.info.address,
        cpus=node.info.cpus,
        gpus=node.info.gpus,
        gateway_pid=link.report.pid if link else None,
        drained=node.is_drained,
    )


def _replica(controller: Controller, replica: Replica) -> ReplicaStatus:
    model, reason, parts = controller.models[replica.spec.name], replica.reason, []
    # Advice on how to make it fit would mislead: the roll makes room, or stops and gives it.
    has_old = any(r.run and not r.spec.runs_like(replica.spec) for r in model.replicas)
    if reason.cause is Cause.NO_ROOM and model.can_go_back and (has_old or model.expects_room):
        reason = Cause.OLD_STOPS_FIRST.of()
    if replica.gives_way_to:
        reason = Cause.GIVING_WAY.of(replica.gives_way_to)
    elif replica.awaits_node and reason.cause in _LACKING and replica.outlook.cause not in _SOON:
        reason = replica.growth
    elif replica.outlook and (replica.lacks_room or (replica.run and not reason)):
        reason = replica.outlook
    elif replica.is_moving and replica.is_ready and not reason:
        reason = Cause.MOVING.of()
    ejected = controller.gateways.why_ejected(replica.urls) if replica.is_ready else ""
    if replica.is_outlier and replica.is_ready:
        reason = Cause.OUTLIER_REPLACED.of(ejected or "is ejected again and again")
    elif ejected:
        cause = Cause.OUTLIER_KEPT if model.replacements.has_given_up else Cause.EJECTED
        reason = cause.of(ejected)
    if run := replica.run:
        for rank, part in enumerate(run.parts):
            given = run.allocations[rank] if run.allocations else None
            pid = run.reports[rank].pid if run.reports else None
            cards, actor_pid = (given.cards, given.actor_pid) if given else ((), None)
            engine, is_headless = divmod(rank, run.engine_parts)
            url = run.urls[engine] if run.urls and not is_headless else None
            parts.append(PartStatus(part.node, pid, part.gpus, cards, actor_pid, part.ranks, url))
    return ReplicaStatus(
        replica.id,
        replica.spec.name,
        replica.state.shown,
        replica.why if reason is replica.reason else str(reason),
        replica.url or None,
        parts,
        replica.restarts,
        str(replica.last_failure),
        controller.gateways.figures(replica.urls),
        blocked=replica.is_blocked and reason is replica.reason and not model.expects_room,
        ejected=bool(ejected),
    )


def _model(controller: Controller, model: Model) -> ModelStatus:
    name, state = model.wanted.name, model.state
    reasons = {
        ModelState.ROLL_STOPPED: Cause.ROLL_STOPPED.of(model.why_refused),
        ModelState.ROLLING: model.progress,
        ModelState.ASLEEP: Cause.GAVE_WAY.of(model.gave_way_to) if model.gave_way_to else "",
    }
    queue = controller.gateways.queued(name), controller.gateways.waits(name)
    return ModelStatus(name, state, str(reasons.get(state, "")), model.count, *queue)
