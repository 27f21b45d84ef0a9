"""The real scheduler and modelled replicas in virtual time: an hour's trace takes seconds.

Each gateway has its own router and scheduler, and knows of the others only by their messages,
which are batched and delayed as between real processes.
"""

import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from warmgate.cli.bench.trace import BLOCK_TOKENS, Row
from warmgate.engine.sim.batching import Batcher, Hardware, Job
from warmgate.engine.sim.host_tier import HostTier
from warmgate.routing.balance.policy import Policy
from warmgate.routing.balance.prefix_policy import PrefixPolicy
from warmgate.routing.balance.replica import Lease, Replica
from warmgate.routing.cache.key import read_prompt
from warmgate.routing.cache.prompt import Prompt
from warmgate.routing.protocol.peer_messages import PeerMessage, Reading, Stage, encode_batch
from warmgate.routing.protocol.table import DEFAULT_MAX_REQUESTS, Limits
from warmgate.routing.schedule.ticket import Priority, Ticket

from .simulated_gateway import Clock, Gateway, Outbox
from .teams import Answer, Team

HARDWARE = Hardware(block_tokens=BLOCK_TOKENS, report_every=32)
_READING_SECONDS = 2.0
_ENGINES_BLOCK = 16


def faster(hardware: Hardware, times: float) -> Hardware:
    return replace(
        hardware,
        step_seconds=hardware.step_seconds / times,
        prefill_tokens_per_second=hardware.prefill_tokens_per_second * times,
        host_tokens_per_second=hardware.host_tokens_per_second * times,
        pull_tokens_per_second=hardware.pull_tokens_per_second * times,
        decode_seconds_per_context_token=hardware.decode_seconds_per_context_token / times,
    )


@dataclass(frozen=True)
class Arrival:
    at: float
    row: Row
    prompt: Prompt
    team: Team | None = None


def prepare(trace: Sequence[tuple[float, Row]], load: float = 1) -> list[Arrival]:
    return [Arrival(at / load, row, prompt_of(row)) for at, row in trace]


def texts_of(row: Row) -> list[str]:
    """One for each block, of four bytes a token."""
    texts = [str(block).ljust(4 * BLOCK_TOKENS) for block in row.hash_ids]
    texts[-1] = texts[-1][: 4 * max(1, row.input_length - BLOCK_TOKENS * (len(texts) - 1))]
    return texts


def prompt_of(row: Row) -> Prompt:
    texts = texts_of(row)
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    messages = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
    return read_prompt({"messages": messages}, 0)


@dataclass
class Setting:
    gateways: int = 4
    replicas: Sequence[Hardware] = (HARDWARE,) * 8
    policy: Callable[[], Policy] = PrefixPolicy
    limits: Limits = field(default_factory=Limits)
    max_requests: int = DEFAULT_MAX_REQUESTS
    speed: float = 1  # engines and clients run so much faster; times are given back unscaled
    delay: float = 0.001  # of the network and the event loops, each way
    linked: bool = True
    has_metrics: bool = True
    streamed: float = 1  # the share of the requests
    clients: int | None = None  # a closed loop: each sends the next request when it has an answer
    restart_at: float | None = None  # the first gateway loses all that it knows
    last_joins_at: float = 0  # the last replica
    tenants: int = 0  # each request of a trace is that of a random one
    reports_hits: bool = False  # Answers say how much of their prompt was cached.
    pulls: bool = False  # The gateways know that the replicas can pull from each other.
    seed: int = 1


@dataclass
class Outcome:
    hit_rate: float = 0
    first_token: list[float] = field(default_factory=list)
    uncached_tokens: list[int] = field(default_factory=list)  # in the order of `first_token`
    duration: list[float] = field(default_factory=list)
    token_seconds: list[float] = field(default_factory=list)  # of each longer answer
    refused: list[float] = field(default_factory=list)  # after how long
    sent: list[tuple[float, int]] = field(default_factory=list)  # when, and to which replica
    seconds: float = 0  # until the last answer
    decision_seconds: float = 0  # in all
    hearing_seconds: float = 0
    peer_bytes: int = 0  # sent, by all gateways together
    prompt_tokens: list[int] = field(default_factory=list)  # by replica
    answers: list[Answer] = field(default_factory=list)  # to teams

    @property
    def mean_first_token(self) -> float:
        return statistics.mean(self.first_token)

    def first_token_at(self, percent: int) -> float:
        return sorted(self.first_token)[len(self.first_token) * percent // 100]


class Simulation:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._clock, self._outcome = setting, Clock(), Outcome()
        self._random = random.Random(setting.seed)
        self._is_linked = setting.linked and setting.gateways > 1
        self._engines = [Batcher(faster(one, setting.speed)) for one in setting.replicas]
        self._tiers = [HostTier(engine.hardware) for engine in self._engines]
        self._computed_tokens = self._asked_tokens = 0
        self._ticking: set[int] = set()
        self._unsent: Iterable[Arrival] = ()
        self._unanswered = 0
        self._teams_stop_at = 0.0
        self._blocks = itertools.count()
        self._policies: dict[Gateway, Policy] = {}  # with those that have been restarted
        self.gateways = [self._make_gateway() for _ in range(setting.gateways)]

    def run_teams(self, teams: Sequence[Team], seconds: float) -> list[Answer]:
        self._teams_stop_at = seconds
        firsts = [
            self._next_of(team, team.starts_at + self._random.random())
            for team in teams
            for _ in range(team.clients)
        ]
        return self.run(firsts).answers

    def _next_of(self, team: Team, at: float) -> Arrival:
        tokens, reply_tokens = team.sizes(self._random)
        blocks = list(itertools.islice(self._blocks, -(-tokens // BLOCK_TOKENS)))
        row = Row(0, tokens, reply_tokens, blocks)
        return Arrival(at, row, prompt_of(row), team)

    def run(self, arrivals: Sequence[Arrival]) -> Outcome:
        setting, outcome, clock = self._setting, self._outcome, self._clock
        self._unanswered = len(arrivals)
        if setting.clients:
            self._unsent = iter(arrivals[setting.clients :])
        for arrival in arrivals[: setting.clients]:
            clock.at(arrival.at / setting.speed, partial(self._arrive, arrival))
        if setting.has_metrics and (self._teams_stop_at or not setting.linked):
            clock.at(0, self._read_engines)
        if setting.restart_at is not None:
            clock.at(setting.restart_at / setting.speed, self._restart_first)
        for gateway in self.gateways if setting.last_joins_at else ():
            gateway.use(len(self._engines) - 1)
            joins_at = setting.last_joins_at / setting.speed
            clock.at(joins_at, partial(gateway.use, len(self._engines)))
        clock.run()
        assert not self._unanswered
        outcome.decision_seconds = sum(gateway.decision_seconds for gateway in self._policies)
        outcome.hearing_seconds = sum(gateway.hearing_seconds for gateway in self._policies)
        outcome.prompt_tokens = [engine.prompt_tokens for engine in self._engines]
        outcome.hit_rate = 1 - self._computed_tokens / self._asked_tokens
        return outcome

    def _make_gateway(self) -> Gateway:
        setting = self._setting
        caches = [
            Reading(one.cache_tokens * setting.has_metrics, host_tokens=one.host_tokens)
            for one in setting.replicas
        ]
        name, clock = str(len(self._policies)), self._clock
        outbox = Outbox(clock, partial(self._broadcast, name) if self._is_linked else None)
        terms = setting.max_requests, setting.limits, setting.delay
        gateway = Gateway(name, clock, outbox, caches, *terms)
        gateway.router.is_cut_off = not setting.linked
        if setting.pulls:
            gateway.share_caches()
        self._policies[gateway] = setting.policy()
        return gateway

    def _later(self, action: Callable[[], object]) -> None:
        self._clock.at(self._clock.now + self._setting.delay, action)

    def _since(self, moment: float) -> float:
        return (self._clock.now - moment) * self._setting.speed

    def _broadcast(self, sender: str, batch: list[PeerMessage]) -> None:
        self._outcome.peer_bytes += len(encode_batch(batch)) * (len(self.gateways) - 1)
        for gateway in self._policies:
            if gateway.name != sender:
                self._later(partial(gateway.hear, sender, batch))

    def _arrive(self, arrival: Arrival) -> None:
        setting, team = self._setting, arrival.team
        streamed = self._random.random() < setting.streamed
        gateway = self._random.choice(self.gateways[: team.gateways if team else None])
        ticket = Ticket("model", arrival.prompt, streamed, self._policies[gateway], self._clock.now)
        if team:
            terms = team.name, team.weight, Priority[team.priority.upper()]
            ticket = Ticket(
                "model", ticket.prompt, team.streamed, ticket.policy, ticket.since, *terms
            )
        elif setting.tenants:
            ticket = structs.replace(ticket, tenant=str(self._random.randrange(setting.tenants)))
        if setting.pulls:
            ticket = structs.replace(ticket, can_pull=True, decodes=arrival.row.output_length > 8)
        gateway.admit(ticket, partial(self._send, gateway, ticket, arrival))

    def _send(
        self, gateway: Gateway, ticket: Ticket, arrival: Arrival, lease: Lease | None
    ) -> None:
        outcome, clock, row = self._outcome, self._clock, arrival.row
        if not lease:
            outcome.refused.append(self._since(ticket.since))
            return self._answered(arrival, 0)
        first_token, is_prefill = 0.0, lease.stage is Stage.PREFILL

        def begin(uncached_tokens: int) -> None:
            nonlocal first_token
            outcome.first_token.append(first_token := self._since(ticket.since))
            outcome.uncached_tokens.append(uncached_tokens)
            if lease.streamed:
                gateway.router.first_token(lease, clock.now)
                gateway.serve()

        def end(reply_bytes: int) -> None:
            if self._setting.reports_hits and lease.stage is Stage.WHOLE:
                lease.note_found(job.cached_tokens / job.prompt_tokens)
            outcome.duration.append(seconds := self._since(ticket.since))
            if job.output_tokens > 16:
                outcome.token_seconds.append((seconds - first_token) / (job.output_tokens - 1))
            self._asked_tokens += job.prompt_tokens
            gateway.scheduler.release(lease, reply_bytes, clock.now)
            gateway.serve()
            self._answered(arrival, row.input_length + row.output_length)

        def hand_over() -> None:
            after = gateway.scheduler.hand_over(ticket, lease, clock.now)
            gateway.serve()
            self._send(gateway, ticket, arrival, after)

        def on_tokens(job: Job, _: float) -> None:
            if job.produced == 1:
                self._tiers[number].store(blocks)
                self._computed_tokens += (uncached := job.prompt_tokens - job.cached_tokens)
                self._later(hand_over if is_prefill else partial(begin, uncached))
            if job.done and not is_prefill:
                self._later(partial(end, 4 * job.produced))

        number, blocks = int(lease.replica.id), row.hash_ids[: row.input_length // BLOCK_TOKENS]
        job = Job(
            blocks, row.input_length, 1 if is_prefill else max(1, row.output_length), on_tokens
        )
        # The simulation's blocks are large. An engine's leave only a few tokens to compute again.
        job.tail_tokens = _ENGINES_BLOCK if lease.stage is Stage.DECODE else BLOCK_TOKENS
        outcome.sent.append((self._since(0), number))
        self._later(partial(self._fetch, number, job, lease.source))

    def _fetch(self, number: int, job: Job, source: Replica | None) -> None:
        engine, tier = self._engines[number], self._tiers[number]
        if not engine.hardware.host_tokens:
            return self._reach_engine(number, job)
        here = tier.holds(job.blocks)
        at_peer = self._tiers[int(source.id)].holds(job.blocks) if source else 0
        job.fetched_blocks = max(here, at_peer)
        ready = tier.fetch(engine.holds(job.blocks), here, at_peer, self._clock.now)
        self._clock.at(ready, partial(self._reach_engine, number, job))

    def _answered(self, arrival: Arrival, tokens: int) -> None:
        self._unanswered -= 1
        self._outcome.seconds = self._since(0)
        for unsent in itertools.islice(self._unsent, 1):
            self._later(partial(self._arrive, unsent))
        if team := arrival.team:
            now = self._clock.now
            self._outcome.answers.append(Answer(team.name, now, now - arrival.at, tokens))
            if (at := now + (team.pause if tokens else 1)) < self._teams_stop_at:
                self._unanswered += 1
                self._clock.at(at, partial(self._arrive, self._next_of(team, at)))

    def _reach_engine(self, number: int, job: Job) -> None:
        self._engines[number].submit(job, self._clock.now)
        if number not in self._ticking:
            self._ticking.add(number)
            self._tick(number)

    def _tick(self, number: int) -> None:
        engine = self._engines[number]
        engine.advance(self._clock.now)
        if engine.is_busy:
            self._clock.at(engine.step_ends, partial(self._tick, number))
        else:
            self._ticking.remove(number)

    def _read_engines(self) -> None:
        for gateway in self.gateways:
            for replica, engine in zip(gateway.replicas, self._engines, strict=True):
                running, waiting = engine.running, len(engine.waiting)
                reading = Reading(
                    engine.hardware.cache_tokens,
                    unowned=max(0, running + waiting - replica.owned),
                    running=running,
                    waiting=waiting,
                    host_tokens=engine.hardware.host_tokens,
                )
                replica.take_reading(reading, self._clock.now)
            gateway.serve()
        if self._unanswered:
            self._clock.at(self._clock.now + _READING_SECONDS, self._read_engines)

    def _restart_first(self) -> None:
        """Its requests run on, as after SIGTERM."""
        peers = list(self._policies) if self._is_linked else []
        self.gateways[0] = fresh = self._make_gateway()
        for peer in peers:
            fresh.hear(
                peer.name, [*peer.scheduler.greeting(self._clock.now), *peer.router.snapshot()]
            )
