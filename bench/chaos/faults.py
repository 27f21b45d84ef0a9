"""What is done to the cluster. Each fault returns once it has been noticed, and is over."""

import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial

from warmgate.routing.protocol.status import ReplicaStatus

from ..family import command_of, is_running
from ..hosts import Host
from .load import Load
from .sickness import SICKNESSES, Patient
from .stage import Stage

_HEAD_AWAY_SECONDS = 10


def url_of(host: Host) -> str:
    return f"http://{host.address}:8000"


class Faults:
    def __init__(self, stage: Stage, load: Load, seed: int) -> None:
        self.began = 0.0
        self.out_of_rotation: float | None = None  # seconds, on the last gateway to notice
        self._stage = stage
        self._load = load
        self._random = random.Random(seed)
        self._edits = 0
        self.by_name: dict[str, Callable[[], None]] = {
            "engine": lambda: self._signal("plain", 0, signal.SIGKILL),
            "later-rank": lambda: self._signal("split", 1, signal.SIGKILL),
            "expert-rank": lambda: self._signal("experts", 1, signal.SIGKILL),
            "actor": lambda: self._signal(self._model(), 0, signal.SIGKILL, of_actor=True),
            "freeze": lambda: self._signal("plain", 0, signal.SIGSTOP),
            "hang": lambda: self._signal("split", 1, signal.SIGSTOP),  # /health still answers
            "raylet": self._raylet,
            "cut": self._cut,
            "controller": self._controller,
            "gateway": self._gateway,
            "roll": lambda: self._roll(self._model()),
            "restart": self._restart,
            "drain": self._drain,
            "scale": self._scale,
            "head": self._head,
            **{name: partial(self._sicken, name) for name in SICKNESSES},
        }

    def _begin(self) -> None:
        self.began, self.out_of_rotation = time.monotonic(), None
        self._load.longest_pause = 0.0

    def _model(self) -> str:
        return self._random.choice(sorted(self._stage.models))

    def _replica(self, model: str) -> ReplicaStatus:
        """The busiest."""
        own = [replica for replica in self._stage.replicas() if replica.model == model]
        return max(own, key=lambda replica: (replica.figures.requests, self._random.random()))

    def _on(self, host: Host) -> list[ReplicaStatus]:
        return [r for r in self._stage.replicas() if any(p.node == host.address for p in r.parts)]

    def _until_replaced(self, victims: list[ReplicaStatus], gateways: Sequence[Host]) -> None:
        stage, urls = self._stage, {victim.url for victim in victims}
        routed = list(victims)

        def all_are_out() -> bool:
            routed[:] = [victim for victim in routed if stage.is_in_rotation(victim.id, gateways)]
            return not routed

        stage.until(all_are_out, 0.03)
        self.out_of_rotation = time.monotonic() - self.began
        stage.until(lambda: not urls & {r.url for r in stage.replicas() if r.state == "ready"})

    def _signal(self, model: str, rank: int, number: int, of_actor: bool = False) -> None:
        victim = self._replica(model)
        pid = victim.parts[rank].actor_pid if of_actor else victim.parts[rank].pid
        assert pid
        self._begin()
        os.kill(pid, number)
        self._until_replaced([victim], self._stage.hosts)
        self._stage.until(
            lambda: any(
                r.id == victim.id and r.restarts > victim.restarts for r in self._stage.replicas()
            )
        )
        if any(is_running(part.pid or 0) for part in victim.parts):
            self._load.failures.append(f"{victim.id} was replaced while a process of it still ran")

    def _sicken(self, name: str) -> None:
        patient = Patient(self._stage, self._load, self._replica("plain"))
        self._begin()
        patient.suffer(SICKNESSES[name])

    def _kill_ray(self, host: Host, *programs: str) -> None:
        for process in self._stage.rays[host].family():
            if command_of(process).partition(" ")[0].endswith(programs):
                process.kill()

    def _raylet(self) -> None:
        victims = self._on(host := self._random.choice(self._stage.hosts[1:]))
        self._begin()
        self._kill_ray(host, "/raylet")
        self._until_replaced(victims, self._stage.hosts)

    def _head(self) -> None:
        victims = self._on(host := self._stage.head)
        self._begin()
        self._kill_ray(host, "/raylet", "/gcs_server")
        time.sleep(_HEAD_AWAY_SECONDS)
        self._stage.until(lambda: self._stage.rays[host].process.poll() is not None)
        self._stage.revive()
        self._stage.until(
            lambda: not {v.url for v in victims} & {r.url for r in self._stage.replicas()}
        )

    def _avoid(self, host: Host) -> None:
        self._load.urls = [url_of(other) for other in self._stage.hosts if other is not host]

    def _use_all(self) -> None:
        self._stage.until_whole()
        self._load.urls = [url_of(host) for host in self._stage.hosts]

    def _cut(self) -> None:
        stage = self._stage
        victims = self._on(host := self._random.choice(stage.hosts[1:]))
        self._avoid(host)
        stage.until(lambda: not self._load.in_flight[url_of(host)])
        self._begin()
        host.unplug(True)
        self._until_replaced(victims, [other for other in stage.hosts if other is not host])
        stage.until(lambda: {replica.state for replica in stage.replicas()} == {"ready"})
        host.unplug(False)
        self._use_all()

    def _gateway(self) -> None:
        """As a load balancer would, we stop sending once it is unready."""
        stage, host = self._stage, self._random.choice(self._stage.hosts)
        self._begin()
        stage.gateways[host].process.terminate()
        stage.until(lambda: stage.get(host, 8000, "/readyz") is None)
        self._avoid(host)
        stage.gateways[host].process.wait()
        stage.start_gateway(host)
        self._use_all()

    def _controller(self) -> None:
        stage, before = self._stage, {r.parts[0].pid for r in self._stage.replicas()}
        self._begin()
        stage.controller.process.kill()
        stage.until(lambda: not stage.controller.family())
        stage.start_controller()
        stage.until_whole()
        if {replica.parts[0].pid for replica in stage.replicas()} != before:
            self._load.failures.append("a new controller did not adopt every engine")

    def _roll(self, model: str) -> None:
        stage, self._edits = self._stage, self._edits + 1
        old = {replica.parts[0].pid for replica in stage.replicas() if replica.model == model}
        self._begin()
        stage.models[model]["env"] = {"EDIT": str(self._edits)}
        stage.write_file()
        stage.until(lambda: not any(is_running(pid or 0) for pid in old))

    def _restart(self) -> None:
        victim = self._replica(self._model())
        self._begin()
        self._stage.command("restart", victim.id)

    def _drain(self) -> None:
        host = self._random.choice([host for host in self._stage.hosts if self._on(host)])
        self._begin()
        self._stage.command("drain", host.address)
        if self._on(host):
            self._load.failures.append(f"{host.address} holds replicas after its drain")
        self._stage.command("drain", host.address, "--undo")

    def _scale(self) -> None:
        self._begin()
        for count in (5, 3):
            self._stage.models["plain"]["replicas"] = count
            self._stage.write_file()
            self._stage.until_whole()
