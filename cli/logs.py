"""warmgate logs"""

import argparse

from .control_client import ask


def run(args: argparse.Namespace) -> None:
    query = {"replica": args.replica, "rank": args.rank, "lines": args.lines}
    if args.previous:
        query["previous"] = 1
    print(ask(args.controller, "GET", "/logs", **query).decode())
