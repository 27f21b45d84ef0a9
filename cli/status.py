"""warmgate status"""

import argparse

import msgspec

from ..routing.status import PartStatus, Status
from .control_client import ask
from .tables import print_table


def run(args: argparse.Namespace) -> None:
    body = ask(args.controller, "GET", "/status")
    if args.json:
        print(msgspec.json.format(body).decode())
        return
    status = msgspec.json.decode(body, type=Status)
    print_table(
        ["NODE", "CPUS", "GPUS", "GATEWAY", "STATE"],
        [
            (n.name, f"{n.cpus:g}", n.gpus, n.gateway or "-", "ready" if n.ready else "not ready")
            for n in status.nodes
        ],
    )
    print()
    print_table(
        ["REPLICA", "MODEL", "STATE", "RESTARTS", "WHERE"],
        [
            (r.id, r.model, r.state, r.restarts, ", ".join(map(_where, r.parts)) or "-")
            for r in status.replicas
        ],
    )
    notes = [f"{node.name}: {node.reason}" for node in status.nodes if node.reason]
    for replica in status.replicas:
        if replica.reason:
            notes.append(f"{replica.id}: {replica.reason}")
        elif replica.last_failure and replica.state != "ready":
            notes.append(f"{replica.id} is starting again. {replica.last_failure}")
    for note in [*notes, *status.warnings]:
        print(f"\n{note}")


def _where(part: PartStatus) -> str:
    share = f" x {part.gpus:g}" if 0 < part.gpus < 1 else ""
    cards = f" GPU {','.join(part.cards)}{share}" if part.cards else ""
    return f"{part.node}{cards}" + (f" (pid {part.pid})" if part.pid else "")
