"""Fetches a model's weights to nodes before any room is reserved there."""

from collections.abc import Iterable

from msgspec import Struct

from ..config.spec import ModelSpec
from . import ray_calls
from .nodes import LiveNode
from .ray_calls import CallFailed, to_json


class Download(Struct, frozen=True):
    is_done: bool
    problem: str = ""


async def download(spec: ModelSpec, nodes: Iterable[LiveNode], control_port: int) -> Download:
    """Starts it where it has not been started, and never waits for it."""
    is_done = True
    for node in nodes if spec.engine == "vllm" else ():
        try:
            call = node.actor and node.actor.download.remote(to_json(spec), control_port)
            problem = await ray_calls.result(call, 10) if call else None
        except CallFailed:
            problem = None
        if problem:
            return Download(False, f"Its download on {node.name} {problem}")
        is_done &= problem is not None
    return Download(is_done)
