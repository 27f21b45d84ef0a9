"""A wire between gateway and engine that breaks where a test says."""

import re

from tests.support.gateways import JSON
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, whole

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
ENGINE_DEAD = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'


class Breaking:
    """Replicas of one engine. `cuts` says after how many events each stream breaks."""

    def __init__(self, rig, url, model="m"):
        self.rig, self.url, self.cuts, self.upstreams = rig, url, [], []
        self.model = model
        self.farewell = b"data: {half"

    async def gateway(self, count=2, **options):
        self.upstreams = [await self.rig.upstream(models=[self.model]) for _ in range(count)]
        for upstream in self.upstreams:
            upstream.answer = lambda seen, upstream=upstream: self._answer(upstream, seen)
        return await self.rig.gateway(*self.upstreams, **options)

    @property
    def generations(self):
        return [s for u in self.upstreams for s in u.seen if "tokenize" not in s.target]

    async def _answer(self, upstream, seen):
        async with self.rig.session.post(
            self.url + seen.target, data=seen.body, headers=JSON
        ) as reply:
            body = await reply.read()
        if reply.content_type != "text/event-stream":
            return seen.send(whole(body, reply.status))
        events = re.findall(rb".*?\n\n", body, re.S)
        cut = self.cuts.pop(0) if self.cuts else None
        seen.send(STREAM_HEAD + b"".join(map(chunk, events[:cut])))
        if cut is None:
            return seen.send(END)
        if self.farewell.endswith(DONE):
            upstream.health = 503 if ENGINE_DEAD in self.farewell else 200
            return seen.send(chunk(self.farewell) + END)
        seen.send(chunk(self.farewell))
        seen.writer.close()


async def read(gateway, body):
    """What the SDK makes of a stream, without the figures that depend on a replica's cache."""
    client = gateway.sdk()
    gateway.stack.push_async_callback(client.close)
    route = client.chat.completions if "messages" in body else client.completions
    named = {key: body[key] for key in ("model", "messages", "prompt", "stream") if key in body}
    pieces = [piece async for piece in await route.create(**named, extra_body=body)]
    choices = [piece.choices[0] for piece in pieces if piece.choices]
    deltas = [choice.delta for choice in choices] if "messages" in body else []
    assert len({(piece.id, piece.created, piece.object) for piece in pieces}) == 1
    return {
        "text": "".join([d.content or "" for d in deltas] or [c.text for c in choices]),
        "roles": [delta.role for delta in deltas if delta.role],
        "ends": [choice.finish_reason for choice in choices if choice.finish_reason],
        "usage": [p.usage.model_dump(exclude={"prompt_tokens_details"}) for p in pieces if p.usage],
    }
