"""Times against load, through real gateway processes onto modelled replicas.

    python -m bench.peak TRACE [--against WARMGATE] [--plot FILE]

Other routers get one process, at which they do best. warmgate gets four.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import uvloop
from matplotlib.figure import Figure

from .routing import measure


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    labels = {
        "first_token_seconds": "first token, mean",
        "first_token_p99": "first token, 99th percentile",
        "seconds": "whole answer, mean",
    }
    for axes, (key, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        for router in dict.fromkeys(row["router"] for row in rows):
            own = [row for row in rows if row["router"] == router]
            width = 3 if router == "warmgate" else 1.5
            loads, seconds = [row["load"] for row in own], [row[key] for row in own]
            axes.plot(loads, seconds, "o-", linewidth=width, label=router)
        axes.set(xlabel="times the trace's own rate", ylabel=f"{label} (s)")
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.suptitle("Measured on eight modelled replicas, not on GPUs", fontsize=10)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--routers", nargs="+", default=["warmgate", "vllm-router"])
    parser.add_argument("--against", metavar="WARMGATE", help="another release's command")
    parser.add_argument("--loads", type=float, nargs="+", default=[2, 3, 4])
    parser.add_argument("--requests", type=int, default=800)
    parser.add_argument("--speed", type=float, default=5, help="model seconds per second")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rows = []
    for router in args.routers + [args.against] * bool(args.against):
        for load in args.loads:
            args.load = load
            gateways = 4 if router in ("warmgate", args.against) else 1
            rows.append(row := uvloop.run(measure(router, gateways, args)) | {"load": load})
            row["router"] = "other release" if router == args.against else router
            print(json.dumps(row), flush=True)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
