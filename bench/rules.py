"""Switches each rule of routing and scheduling off in turn, in virtual time.

    python -m bench.rules [RULE...] [--trace FILE...] [--seeds 1 2 3]

A figure is a ratio of the run without the rule to the run with it, one for each seed. So a rule
earns its place where they are all well above 1.
"""

import argparse
import contextlib
import functools
import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from msgspec import structs

from warmgate.cli.bench.trace import read_trace
from warmgate.routing.cache.prompt import NO_PROMPT
from warmgate.routing.protocol.table import Limits

from .simulator import HARDWARE, Arrival, Setting, Simulation, faster, prepare, prompt_of
from .teams import Team, seconds_at, work
from .workloads import make_trace

Figures = dict[str, float]
Case = Callable[[int], Figures]
_REPLICAS = 4


def replayed(
    source: str | Path,
    load: float = 1,
    requests: int = 900,
    edit: Callable[[Arrival, int], Arrival] = lambda arrival, _: arrival,
    **changes: Any,
) -> Case:
    @functools.cache
    def arrivals(seed: int) -> list[Arrival]:
        if isinstance(source, Path):  # Each seed takes another part of the file.
            rows = read_trace(source)[500 * (seed - 1) :][:requests]
            rows = [(at - rows[0][0], row) for at, row in rows]
        else:
            rows = make_trace(source, seed, _REPLICAS)[:requests]
        return [edit(arrival, number) for number, arrival in enumerate(prepare(rows, load))]

    def run(seed: int) -> Figures:
        usual = Setting(1, [HARDWARE] * _REPLICAS, seed=seed)
        outcome = Simulation(replace(usual, **changes)).run(arrivals(seed))
        figures = {
            "first_token": outcome.mean_first_token,
            "first_token_p99": outcome.first_token_at(99),
            "whole_answer": statistics.mean(outcome.duration),
        }
        if outcome.refused:
            figures["until_refused"] = statistics.mean(outcome.refused) + 0.01
        return figures

    return run


def shared(tokens: int, reply: int, streamed: bool, max_requests: int) -> Case:
    """Two tenants with weights of 2 and 1. The heavier has fewer clients, at one gateway."""

    def run(seed: int) -> Figures:
        heavy = Team("heavy", 40, tokens, reply, weight=2, gateways=1, streamed=streamed)
        light = Team("light", 100, tokens, reply, streamed=streamed)
        setting = Setting(2, [HARDWARE] * 2, max_requests=max_requests, seed=seed)
        answers = Simulation(setting).run_teams([heavy, light], 50)
        ratio = work(answers, "heavy", 20, 50) / work(answers, "light", 20, 50) / 2
        return {"unfairness": max(ratio, 1 / ratio)}

    return run


def beside(quick: Team, *others: Team, **changes: Any) -> Case:
    def run(seed: int) -> Figures:
        setting = replace(Setting(1, [HARDWARE] * 2, seed=seed), **changes)
        answers = Simulation(setting).run_teams([quick, *others], 60)
        return {f"{one.name}_p95": seconds_at(95, answers, one.name) for one in (quick, *others)}

    return run


def _with_an_unrendered_field(arrival: Arrival, number: int) -> Arrival:
    """Each turn differs early in something that the engine does not see, and names its session."""
    blocks = arrival.row.hash_ids
    row = structs.replace(arrival.row, hash_ids=[*blocks[:9], -number - 1, *blocks[10:]])
    return replace(arrival, prompt=structs.replace(prompt_of(row), session=blocks[8] + 1))


def _with_dropped_text(arrival: Arrival, number: int) -> Arrival:
    """The chat template changes the history, so the engine finds less than the hashes promise."""
    blocks = arrival.row.hash_ids
    fresh = [-(1000 * number + n + 1) for n in range(len(blocks) - 12)]
    return replace(arrival, row=structs.replace(arrival.row, hash_ids=[*blocks[:12], *fresh]))


CASES = {
    "calm": replayed("chats", 1.5),
    "peak": replayed("office", 1.1),
    "peak, 8 gateways": replayed("office", 1.1, gateways=8),
    "overload": replayed("office", 2, max_requests=16, limits=Limits(queue_seconds=20)),
    "retrieval": replayed("retrieval", requests=1400),
    "hot prefix": replayed("hot-prefix"),
    "bursts": replayed("bursts"),
    "long sessions": replayed("long-sessions", 1.5),
    "new replica": replayed("hot-prefix", requests=1400, last_joins_at=30),
    "audio": replayed("chats", 0.6, edit=lambda one, _: replace(one, prompt=NO_PROMPT)),
    "cut off": replayed("chats", gateways=4, linked=False),
    "mixed speeds": replayed("office", 0.9, replicas=[faster(HARDWARE, n) for n in (0.4, 1.6) * 2]),
    "named": replayed("chats", 1.5, edit=_with_an_unrendered_field, reports_hits=True),
    "dropped text": replayed("long-sessions", 0.15, 700, _with_dropped_text, reports_hits=True),
    "whole answers": shared(2000, 8, False, 256),
    "few places": shared(100, 60, True, 8),
    "high priority": beside(
        Team("high", 1, 100, 20, "high", pause=0.5, gateways=1),
        Team("low", 60, 100, 200, "low"),
        gateways=4,
        max_requests=8,
    ),
    "large prompts": beside(
        Team("small", 10, 9000, 200),
        Team("large", 1, 70_000, 20, pause=5),
        replicas=[replace(HARDWARE, cache_tokens=120_000)],
    ),
    "huge prompts": beside(
        Team("small", 12, 1500, 400),
        Team("huge", 1, 130_000, 20, pause=5),
        replicas=[replace(HARDWARE, cache_tokens=120_000)],
    ),
}


def _never(*_: object) -> bool:
    return False


_POLICY = "calm", "peak", "retrieval", "hot prefix", "bursts", "long sessions", "traces"
_PEAK = "peak", "peak, 8 gateways", "traces"
_FAST = "peak, 8 gateways", "fast traces"
# What switches each rule off, below `warmgate.routing`, and the cases in which it may matter.
RULES: dict[str, tuple[dict[str, object], tuple[str, ...]]] = {
    "pacing": ({"balance.replica.Replica.is_paced": False}, _PEAK),
    "cheapest-first": ({"schedule.score.HANDICAP": 0}, _PEAK),
    "following": ({"schedule.score.FOLLOWS_AT": 1e12}, ("bursts", "traces")),
    "rescoring": ({"schedule.queue.Queue.rescore_after": _never}, ("long sessions", "traces")),
    "keeping-room": ({"schedule.score.Capacity.keep_room": _never}, ("large prompts",)),
    "tiny-passes": ({"schedule.score.TINY": 0}, ("huge prompts",)),
    "leaving-to-peers": (
        {"schedule.dispatch.Cycle._may_leave": _never},
        ("peak, 8 gateways", "few places", "high priority"),
    ),
    "notice": ({"schedule.dispatch.Cycle._yields_to_peers": _never}, _FAST),
    "impatience": ({"schedule.score.IMPATIENCE": 0}, _FAST),
    "forecast": ({"schedule.overload.Forecast.wait": lambda *_: 0.0}, ("overload",)),
    "window": ({"balance.window.Window.update": _never}, ("whole answers",)),
    "trust": ({"balance.trust.Trust.learn": _never}, ("dropped text",)),
    "sessions": ({"balance.sessions.Sessions.credit": _never}, ("named",)),
    "copy-penalty": ({"balance.prefix_policy.COPY_PENALTY": 0}, _POLICY),
    "busy-prefixes": ({"balance.prefix_policy._waste": lambda *_: 1.0}, (*_POLICY, "new replica")),
    "stall-cost": ({"balance.prefix_policy.STALL_PER_REQUEST": 0}, _POLICY),
    "request-cost": ({"balance.prefix_policy.COST_PER_REQUEST": 0}, ("calm", "peak", "audio")),
    "context-cost": ({"balance.prefix_policy.COST_PER_CONTEXT_AND_REPLY_TOKEN": 0}, _POLICY),
    "speed": ({"balance.prefix_policy.sqrt": lambda _: 1.0}, ("mixed speeds",)),
    "home-when-cut-off": ({"balance.router._unheard_share": lambda _: 0.0}, ("cut off",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", default=list(RULES), help=", ".join(RULES))
    parser.add_argument("--trace", type=Path, nargs="+", default=[])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    if unknown := set(args.rules) - RULES.keys():
        parser.error(f"there is no rule {unknown.pop()}. Name some of: {', '.join(RULES)}")
    fleet: dict[str, Any] = {"replicas": [HARDWARE] * 8, "gateways": 4, "speed": 10}
    groups = {
        "traces": {path.stem: replayed(path, 1.2, 800) for path in args.trace},
        "fast traces": {f"{p.stem}, fast": replayed(p, 2.5, 2000, **fleet) for p in args.trace},
    }
    cases = CASES | groups["traces"] | groups["fast traces"]
    with_all = functools.cache(lambda case, seed: cases[case](seed))
    for rule in args.rules:
        switches, names = RULES[rule]
        for case in (one for name in names for one in groups.get(name, [name])):
            on = [with_all(case, seed) for seed in args.seeds]
            with contextlib.ExitStack() as stack:
                for target, value in switches.items():
                    stack.enter_context(patch(f"warmgate.routing.{target}", value))
                pairs = list(zip(on, map(cases[case], args.seeds), strict=True))
            ratios = {
                name: [round(b[name] / a[name], 2) for a, b in pairs if name in a and name in b]
                for name in on[0]
            }
            print(json.dumps({"rule": rule, "case": case, **ratios}), flush=True)


if __name__ == "__main__":
    main()
