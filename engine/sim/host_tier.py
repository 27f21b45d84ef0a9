"""A timing model of an engine's cache in host memory, and of its link to its peers."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from .batching import Hardware


class HostTier:
    def __init__(self, hardware: Hardware) -> None:
        self.pulled_tokens = 0
        self._hardware = hardware
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._link_free_at = 0.0

    def holds(self, blocks: Sequence[int]) -> int:
        """How many of the first blocks."""
        return sum(1 for _ in itertools.takewhile(self._blocks.__contains__, blocks))

    def store(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._hardware.host_tokens // self._hardware.block_tokens:
            self._blocks.popitem(last=False)

    def fetch(self, on_device: int, here: int, at_peer: int, now: float) -> float:
        """When so many blocks have reached the device. Pulls take turns on the link."""
        hardware, here = self._hardware, max(on_device, here)
        if (pulled := (at_peer - here) * hardware.block_tokens) > 0:
            self.pulled_tokens += pulled
            now = max(now, self._link_free_at) + pulled / hardware.pull_tokens_per_second
            self._link_free_at = now
        loaded = (max(here, at_peer) - on_device) * hardware.block_tokens
        return now + loaded / hardware.host_tokens_per_second
