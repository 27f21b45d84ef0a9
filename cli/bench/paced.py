"""Workloads that send a given number of requests at a given rate, however slowly they end."""

import itertools
import random
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from ..failure import BadUsage
from .client import Client, Result
from .trace import Message, Row, messages_of, words
from .workloads import Chats


class Paced(Protocol):
    """One step's requests. All their text comes from the step's seed."""

    def moments(self, count: int) -> list[float]:
        """When each request is due, as a share of the step's length."""

    async def send(self, client: Client, number: int) -> Result: ...


class PacedChats:
    """Conversations take turns. If all of them wait for an answer, a new one begins."""

    def __init__(self, chats: Chats, seed: int) -> None:
        self._chats, self._seed = chats, seed
        self._system = words(chats.system_tokens, seed)
        self._idle: deque[tuple[list[Message], int]] = deque()
        self._open = 0

    def moments(self, count: int) -> list[float]:
        # Independent users arrive like this, with bursts and lulls.
        chance = random.Random(self._seed)
        return sorted(chance.random() for _ in range(count))

    async def send(self, client: Client, number: int) -> Result:
        if self._idle and self._open >= self._chats.concurrency:
            messages, turns = self._idle.popleft()
        else:
            messages = [{"role": "system", "content": self._system}] if self._system else []
            turns, self._open = 0, self._open + 1
        question = words(self._chats.turn_tokens, (self._seed, number))
        messages.append({"role": "user", "content": question})
        result = await client.chat(messages, self._chats.reply_tokens)
        if result.error or turns + 1 == self._chats.turns:
            self._open -= 1
        else:
            messages.append({"role": "assistant", "content": result.text})
            self._idle.append((messages, turns + 1))
        return result


class PacedTrace:
    """The trace from its start, with its bursts. At its end it begins again, with new text."""

    def __init__(self, trace: Sequence[tuple[float, Row]], seed: int) -> None:
        self._trace, self._seed = trace, seed

    def moments(self, count: int) -> list[float]:
        lap = len(self._trace) / own_rate(self._trace)
        endless = (laps * lap + at for laps in itertools.count() for at, _ in self._trace)
        *moments, end = itertools.islice(endless, count + 1)
        return [at / end for at in moments]

    async def send(self, client: Client, number: int) -> Result:
        laps, index = divmod(number, len(self._trace))
        row = self._trace[index][1]
        messages = messages_of(row, derived_seed(self._seed, laps))
        return await client.chat(messages, row.output_length, ignore_eos=True)


def own_rate(trace: Sequence[tuple[float, Row]]) -> float:
    if not trace[-1][0]:
        raise BadUsage("--find-rate needs a trace whose requests have different timestamps.")
    return (len(trace) - 1) / trace[-1][0]


def derived_seed(seed: int, number: int) -> int:
    """A sum would give a run with the next seed this run's text, which the caches still hold."""
    return random.Random(f"{seed} {number}").getrandbits(64)
