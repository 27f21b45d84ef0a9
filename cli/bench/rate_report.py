"""The search's steps as figures, as a table and as a plot."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..tables import print_table
from .find_rate import outcome
from .search import Step, Target, bounds, is_lower_bound


def _round(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def figures(steps: Sequence[Step], target: Target, trace_rate: float | None) -> dict[str, Any]:
    rate, _ = bounds(steps)
    replicas = max(step.replicas for step in steps) or None
    for_each = rate / replicas if rate and replicas else None
    return {
        "rate": _round(rate),
        "at_least": is_lower_bound(steps),
        "replicas": replicas,
        "rate_per_replica": _round(for_each),
        "trace_rate": _round(trace_rate),
        "replicas_for_trace": math.ceil(trace_rate / for_each) if trace_rate and for_each else None,
        "target": {"ttft_p95": target.ttft_p95, "itl_p95": target.itl_p95},
        "obstacle": steps[-1].obstacle,
        "steps": [
            {
                "rate": _round(step.rate),
                "missed": step.missed,
                "kept_up": step.kept_up,
                "requests": step.requests,
                "failed": step.failed,
                "ttft_p95": _round(step.ttft_p95),
                "itl_p95": _round(step.itl_p95),
                "hit_rate": _round(step.hit_rate),
            }
            for step in sorted(steps, key=lambda step: step.rate)
        ],
        "errors": dict(sum((Counter(step.errors) for step in steps), Counter()).most_common(10)),
    }


def print_figures(found: dict[str, Any]) -> None:
    formats = {
        "rate": ".2f",
        "requests": "d",
        "failed": "d",
        "ttft_p95": ".3f",
        "itl_p95": ".3f",
        "hit_rate": ".1%",
    }
    print_table(
        ["REQUESTS/S", "REQUESTS", "FAILED", "TTFT P95", "ITL P95", "CACHE HITS", "TARGET"],
        [
            (
                *("-" if step[key] is None else format(step[key], f) for key, f in formats.items()),
                outcome(step["missed"], step["kept_up"]),
            )
            for step in found["steps"]
        ],
    )
    if found["errors"]:
        print()
        print_table(["ERROR", "REQUESTS"], found["errors"].items())
    print()
    print("\n".join(conclusions(found)))


def conclusions(found: dict[str, Any]) -> list[str]:
    lines = [found["obstacle"]] if found["obstacle"] else []
    if not all(step["kept_up"] for step in found["steps"]):
        lines.append("This client could not keep up. Test fewer replicas, or use a faster machine.")
    if found["rate"] is None:
        lowest = found["steps"][0]
        advice = " Loosen it, or make single requests faster."
        if lines or "failures" in lowest["missed"]:
            advice = ""
        return [*lines, f"No rate down to {lowest['rate']:.2f} a second met the target.{advice}"]
    rate = f"{'at least ' * found['at_least']}{found['rate']:.2f}"
    lines.append(f"The highest rate that meets the target is {rate} requests a second.")
    if each := found["rate_per_replica"]:
        who = "1 replica" if found["replicas"] == 1 else f"{found['replicas']} replicas"
        lines.append(f"{who} answered, so plan one for each {each:.2f} requests a second.")
    if found["trace_rate"]:
        needs = found["replicas_for_trace"]
        lines.append(
            f"The trace's own rate is {found['trace_rate']:.2f} a second"
            + (f", which needs about {needs}." if needs else ".")
        )
    return lines


def plot(found: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {"ttft": "time to first token", "itl": "time between tokens"}
    names = [name for name in labels if found["target"][f"{name}_p95"]]
    figure = Figure(figsize=(1 + 5 * len(names), 3.8), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        key = f"{name}_p95"
        steps = [step for step in found["steps"] if step["kept_up"] and step[key] is not None]
        axes.plot([step["rate"] for step in steps], [step[key] for step in steps], marker="o")
        if missed := [(step["rate"], step[key]) for step in steps if step["missed"]]:
            rates, seconds = zip(*missed, strict=True)
            axes.plot(rates, seconds, "o", color="red", label="missed")
        axes.axhline(found["target"][key], color="grey", linestyle="--", label="target")
        if found["rate"]:
            axes.axvline(found["rate"], color="green", label=f"{found['rate']:.2f} a second")
        axes.set(xlabel="requests a second", ylabel=f"{labels[name]}, p95 (s)")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path, dpi=130)
