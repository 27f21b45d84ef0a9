"""Replays a trace through real gateway processes, onto eight modelled replicas.

    python -m bench.routing TRACE --routers warmgate smg --gateways 1 4 8 [--plot FILE]

Each request goes to a gateway picked at random. Times are in the model's seconds.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import psutil
import uvloop
from matplotlib.figure import Figure

from warmgate.cli.bench.client import Client
from warmgate.cli.bench.report import figures
from warmgate.cli.bench.trace import read_trace
from warmgate.cli.bench.workloads import replay

from . import rig


async def measure(router: str, gateways: int, args: argparse.Namespace) -> dict[str, Any]:
    ports = rig.free_ports(8)
    upstreams = [rig.url(port) for port in ports]
    async with rig.session() as session:
        with rig.running([sys.executable, "-m", "bench.fleet", *map(str, (args.speed, *ports))]):
            await rig.until_serving(session, upstreams)
            with rig.gateways(router, gateways, upstreams) as (urls, _):
                await rig.until_serving(session, urls)
                await asyncio.sleep(2)  # for the gateways to meet
                client = Client(session, urls, rig.MODEL, seed=1)
                psutil.cpu_percent()
                await replay(
                    client, read_trace(args.trace, args.requests), args.load * args.speed, 0
                )
    found = figures(client.results)
    return {
        "router": router,
        "gateways": gateways,
        "failed": found["failed"],
        "hit_rate": round(found["hit_rate"], 3),
        "first_token_seconds": round(found["time_to_first_token"]["mean"] * args.speed, 2),
        "first_token_p99": round(found["time_to_first_token"]["p99"] * args.speed, 1),
        "seconds": round(found["duration"]["mean"] * args.speed, 1),
        "machine_busy_percent": round(psutil.cpu_percent()),
    }


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    labels = {"hit_rate": "cache hit rate", "first_token_seconds": "mean time to first token (s)"}
    counts = sorted({row["gateways"] for row in rows})
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for router in dict.fromkeys(row["router"] for row in rows):
            own = [row for row in rows if row["router"] == router]
            style: dict[str, Any] = {
                "linewidth": 3 if router == "warmgate" else 1.5,
                "marker": "o",
                "label": router,
            }
            axes.plot([row["gateways"] for row in own], [row[key] for row in own], **style)
        axes.set(xlabel="gateways", ylabel=label, xticks=counts, ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower left")
    figure.suptitle("Measured on eight modelled replicas, not on GPUs", fontsize=10)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--routers", nargs="+", choices=list(rig.COMMANDS), default=["warmgate"])
    parser.add_argument("--gateways", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--requests", type=int)
    parser.add_argument("--load", type=float, default=1.5, help="times the trace's own rate")
    parser.add_argument("--speed", type=float, default=5, help="model seconds per second")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rows = []
    for router in args.routers:
        for gateways in args.gateways:
            rows.append(uvloop.run(measure(router, gateways, args)))
            print(json.dumps(rows[-1]), flush=True)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
