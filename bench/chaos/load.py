"""Steady requests, each compared with what the simulated engine must write."""

import asyncio
import itertools
import random
import time
from collections import Counter
from typing import Any

import aiohttp
import orjson

from warmgate.engine.sim import text

from ..rig import session
from .agents import MESSAGES, RESPONSES, agents_request, fault_in_agents

_IN_TURN_SHARE, _TURN_SECONDS = 0.05, 30


class Load:
    def __init__(self, urls: list[str], models: list[str], rate: float, seed: int) -> None:
        self.urls = urls  # those that new requests go to
        self.in_flight = Counter[str]()
        self.sent = Counter[str]()  # by the model that has answered
        self.failures: list[str] = []
        self.failed_at: list[float] = []
        self.longest_pause = 0.0  # that a client has seen since this was cleared
        self.is_ending = False
        self.keys = [""]  # each request has one of these
        self.adapters: dict[str, str] = {}  # their models
        self.agents_share = 0.0
        self.in_turn: list[str] = []  # further models, of which only one is asked for at a time
        self._models = models
        self._rate = rate
        self._random = random.Random(seed)

    async def run(self) -> None:
        async with session() as client, asyncio.TaskGroup() as requests:
            due = time.monotonic()
            while not self.is_ending:
                url, (path, body) = self._random.choice(self.urls), self._request()
                self.in_flight[url] += 1
                requests.create_task(self._send(client, url, path, body))
                due += self._random.expovariate(self._rate)
                await asyncio.sleep(due - time.monotonic())

    def _request(self) -> tuple[str, dict[str, Any]]:
        pick = self._random
        model = pick.choice(self._models)
        if self.in_turn and pick.random() < _IN_TURN_SHARE:
            model = self.in_turn[int(time.monotonic() / _TURN_SECONDS) % len(self.in_turn)]
        body = {
            "model": model,
            "max_tokens": pick.randint(20, 80),
            "temperature": pick.choice([0, 1]),
        }
        if pick.random() < 0.9:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        topic, question = (
            f"Topic {pick.randrange(pick.choice([30, 10**6]))}. " * 100,
            f"Question {pick.getrandbits(32)}",
        )
        if body["model"] not in self.adapters and pick.random() < self.agents_share:
            path, fields = agents_request(pick, topic, question)
            return path, {"model": body["model"], **fields}
        if pick.random() < 0.2:
            return "/v1/completions", body | {"prompt": topic + question}
        turns = (("system", topic), ("user", question))
        messages = [{"role": role, "content": said} for role, said in turns]
        return "/v1/chat/completions", body | {"messages": messages}

    async def _send(
        self, client: aiohttp.ClientSession, url: str, path: str, body: dict[str, Any]
    ) -> None:
        try:
            times, lines = [time.monotonic()], []
            headers = {"x-api-key": self._random.choice(self.keys)}
            async with client.post(url + path, json=body, headers=headers) as reply:
                answering = reply.headers.get("x-warmgate-model", body["model"])
                self.sent[self.adapters.get(answering, answering)] += 1
                async for line in reply.content:
                    times.append(time.monotonic())
                    lines += line.removeprefix(b"data: ").splitlines()
            if body.get("stream") and answering not in self.in_turn:  # those wait for a card
                pauses = (later - earlier for earlier, later in itertools.pairwise(times))
                self.longest_pause = max(self.longest_pause, *pauses)
            lines = [line for line in lines if line and not line.startswith(b":")]
            if path in (RESPONSES, MESSAGES):
                problem = fault_in_agents(path, body, lines)
            else:
                problem = fault_in(body, lines, knows_text=answering not in self.adapters)
        except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            problem = repr(error)
        finally:
            self.in_flight[url] -= 1
        if problem:
            self.failed_at.append(time.monotonic())
            self.failures.append(f"{url} {body['model']}: {problem}")


def fault_in(body: dict[str, Any], lines: list[bytes], knows_text: bool) -> str | None:
    if body.get("stream") and lines[-1:] != [b"[DONE]"]:
        return f"it ends in {lines[-1:]}"
    events = [orjson.loads(line) for line in (lines[:-1] if body.get("stream") else lines)]
    if "error" in events[-1]:
        return str(events[-1])
    choices = [choice for event in events for choice in event["choices"]]
    said = (c.get("delta") or c.get("message") or {"content": c.get("text")} for c in choices)
    prompt = text.render_chat(body) if "messages" in body else body["prompt"].encode()
    usage, expected = events[-1]["usage"], "".join(text.generate(prompt, body["max_tokens"]))
    for name, found, wanted in (
        ("text", "".join(s.get("content") or "" for s in said), expected),
        ("ends", [c["finish_reason"] for c in choices if c["finish_reason"]], ["length"]),
        ("ids", len({event["id"] for event in events}), 1),
        ("prompt_tokens", usage["prompt_tokens"], text.count_tokens(prompt)),
        ("completion_tokens", usage["completion_tokens"], body["max_tokens"]),
    ):
        if found != wanted and (knows_text or name != "text"):
            return f"its {name}: {found}"
    return None
