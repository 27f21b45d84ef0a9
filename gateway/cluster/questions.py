"""Asks all gateways for what only one of them knows, and answers their questions."""

import asyncio
import itertools
from collections.abc import Callable, Mapping

from ...routing.protocol.peer_messages import Answer, Question, Topic, encode_batch
from .outbox import Outbox
from .peer_link import PeerLink

# It gets the tenant and the key, and gives no bytes if it knows nothing.
Source = Callable[[str | None, str], bytes]

_PATIENCE_SECONDS = 0.5


class Questions:
    def __init__(self, outbox: Outbox, sources: Mapping[Topic, Source]) -> None:
        self._outbox, self._sources = outbox, sources
        self._numbers = itertools.count()
        self._open: dict[tuple[int, str], asyncio.Future[bytes]] = {}

    async def ask(
        self, topic: Topic, tenant: str | None = None, key: str = "", *, one_will_do: bool = False
    ) -> tuple[list[bytes], bool]:
        """The answers, this gateway's first, and whether every linked peer gave one in time."""
        own, peers = self._sources[topic](tenant, key), list(self._outbox.links)
        answers, number = [own] if own else [], next(self._numbers)
        if not peers or (answers and one_will_do):
            return answers, True
        waiting = {self._open.setdefault((number, peer), asyncio.Future()) for peer in peers}
        self._outbox.send([Question(number, topic, tenant, key)])
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while waiting and not (answers and one_will_do):
                    done, waiting = await asyncio.wait(waiting, return_when="FIRST_COMPLETED")
                    answers += filter(None, (one.result() for one in done))
        except TimeoutError:
            return answers, False
        finally:
            for peer in peers:
                self._open.pop((number, peer), None)
        return answers, True

    def hear(self, link: PeerLink, message: Question | Answer) -> None:
        if isinstance(message, Question):
            body = self._sources[message.topic](message.tenant, message.key)
            link.send(encode_batch([Answer(message.number, body)]))
        elif waiting := self._open.pop((message.number, link.peer), None):
            waiting.set_result(message.body)
