"""warmgate down"""

import argparse
import time

from .control_client import NoController, ask
from .failure import Failure
from .on_ray import run_on_ray

_WAIT_SECONDS = 180


def run(args: argparse.Namespace) -> None:
    if args.ray_address:
        print(f"Stopped {run_on_ray(args.ray_address, _take_down)} replicas, and the gateways.")
        return
    try:
        ask(args.controller, "POST", "/down")
    except NoController as error:
        raise Failure(f"{error} Without one, use `warmgate down --ray-address ADDR`.") from None
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            ask(args.controller, "GET", "/status")
        except Failure:
            print("Stopped the replicas, the gateways and the controller.")
            return
        time.sleep(0.2)
    raise Failure(f"It is still stopping after {_WAIT_SECONDS} s. See the output of `serve`.")


async def _take_down() -> int:
    from ..engine.take_down import take_down

    return await take_down(from_outside=True)
