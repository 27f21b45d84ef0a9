"""The scheduler beside sending at once, in virtual time, on cases that it was not tuned on.

python -m bench.held_out [CASE...] [--seeds 1 2 3]
"""

import argparse
import json
import statistics
from dataclasses import replace
from typing import Any

from warmgate.routing.balance.prefix_policy import PrefixPolicy

from .simulator import HARDWARE, Outcome, Setting, Simulation, faster, prepare
from .workloads import make_trace

_CPU = replace(faster(HARDWARE, 0.04), cache_tokens=200_000, step_tokens=2048)
_MIXED = [faster(HARDWARE, 0.4), faster(HARDWARE, 1.6)] * 4

# The workload, a multiple of its rate, and how the setting differs from the usual one.
CASES: dict[str, tuple[str, float, dict[str, Any]]] = {
    "calm": ("office", 0.6, {}),
    "overloaded": ("office", 1, {}),
    "waves": ("waves", 1, {}),
    "closed-loop-64": ("office", 1, {"clients": 64}),
    "closed-loop-600": ("office", 1, {"clients": 600}),
    "short-prompts": ("short-prompts", 1, {}),
    "unstreamed": ("office", 1, {"streamed": 0}),
    "half-streamed": ("office", 1, {"streamed": 0.5}),
    "embeddings": ("embeddings", 1, {"streamed": 0, "has_metrics": False}),
    "no-metrics": ("office", 1, {"has_metrics": False}),
    "cut-off": ("office", 1, {"linked": False}),
    "mixed-speeds": ("office", 1, {"replicas": _MIXED}),
    "five-times-faster": ("office", 1, {"speed": 5}),
    "five-times-slower": ("office", 1, {"speed": 0.2}),
    "cpu-engines": ("short-prompts", 0.012, {"replicas": [_CPU] * 8, "clients": 100}),
    "few-places": ("office", 0.7, {"max_requests": 12}),
}


class AtOnce(PrefixPolicy):
    """The same choice, made as each request comes."""


def figures(outcomes: list[Outcome]) -> dict[str, float]:
    each: dict[str, list[float]] = {
        "hit_rate": [one.hit_rate for one in outcomes],
        "first_token": [one.mean_first_token for one in outcomes],
        "first_token_p99": [one.first_token_at(99) for one in outcomes],
        "whole_answer": [statistics.mean(one.duration) for one in outcomes],
        "answers_per_second": [len(one.duration) / one.seconds for one in outcomes],
        "refused": [len(one.refused) for one in outcomes],
    }
    return {name: round(statistics.mean(values), 3) for name, values in each.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}. Name some of: {', '.join(CASES)}")
    for name in args.cases:
        workload, load, changes = CASES[name]
        traces = [prepare(make_trace(workload, seed), load) for seed in args.seeds]
        setting, row = Setting(**changes), {}
        for label, policy in ("at_once", AtOnce), ("scheduled", PrefixPolicy):
            runs = [Simulation(replace(setting, policy=policy)).run(trace) for trace in traces]
            row[label] = figures(runs)
        print(json.dumps({"case": name, **row}), flush=True)


if __name__ == "__main__":
    main()
