"""warmgate drain"""

import argparse
import json
import time

from ..engine.control.states import ReplicaState
from .control_client import ask, follow_status
from .failure import Failure

_STUCK_SECONDS = 10.0


def run(args: argparse.Namespace) -> None:
    how = "undo" if args.undo else "leaving" if args.leaving else "drain"
    names = json.loads(ask(args.controller, "POST", "/drain", node=args.node, how=how))
    if args.undo:
        print(f"{args.node} takes replicas again.")
        return
    said, moved_at = "", time.monotonic()
    for status in follow_status(args.controller):
        here = [r for r in status.replicas if any(part.node in names for part in r.parts)]
        if not here:
            print(f"{args.node} holds no replica, and gets none.")
            return
        if not any(node.drained for node in status.nodes if node.name in names):
            raise Failure(f"The drain of {args.node} has been undone.")
        own = [r for r in status.replicas if r.model in {one.model for one in here}]
        roomless = [r for r in own if r.state != ReplicaState.READY and not r.parts and r.reason]
        # One that waits and is not blocked will get another model's room, or a new node.
        stuck = [r for r in roomless if r.blocked or r.state != ReplicaState.WAITING]
        line = "; ".join(f"{r.id} is {r.state}" for r in here) + "."
        line += "".join(f" {r.id}: {r.reason}" for r in roomless if r not in stuck)
        if line != said:
            print(f"Waiting: {(said := line)}", flush=True)
        if not stuck or any(r.state != ReplicaState.READY for r in own if r not in stuck):
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > _STUCK_SECONDS:
            raise Failure(
                f"The last replica of {stuck[0].model} stays on {args.node}, and moves by itself "
                f"once it can. {stuck[0].reason} To stop it anyway, pass --leaving."
            )
