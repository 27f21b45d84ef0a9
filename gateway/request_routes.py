"""GET /v1/requests and /v1/requests/ID: the records of recent requests, from all gateways."""

import asyncio
from collections import defaultdict

import orjson
from aiohttp import web

from ..routing.protocol.peer_messages import Topic
from ..routing.protocol.tenants import Tenant
from .cluster.questions import Questions
from .errors import Refusal, check_method, json_response, unavailable
from .observe.recent import KEPT, SLOWEST
from .observe.record import shortened

PATH = "/v1/requests"
# Between a tenant's look-ups, since each has every gateway go through all its records.
_PAUSE_SECONDS = 0.02


class RequestRoutes:
    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)  # By tenant.

    async def answer(self, http: web.BaseRequest, tenant: Tenant) -> web.Response:
        check_method(http, "GET", "HEAD")
        await (turn := self._turns[tenant.name]).acquire()
        asyncio.get_running_loop().call_later(_PAUSE_SECONDS, turn.release)
        return await _look_up(self._questions, http, tenant)


async def _look_up(questions: Questions, http: web.BaseRequest, tenant: Tenant) -> web.Response:
    whose = None if tenant.admin else tenant.name
    if not (id := shortened(http.path.removeprefix(PATH).removeprefix("/"))):
        answers, _ = await questions.ask(Topic.SLOWEST, whose)
        lines = [line for one in answers for line in orjson.loads(one)]
        lines.sort(key=lambda line: -(line["first_token_seconds"] or line["seconds"]))
        return json_response({"object": "list", "data": lines[:SLOWEST]})
    answers, are_all = await questions.ask(Topic.RECORD, whose, id)
    if answers:
        return json_response(max(map(orjson.loads, answers), key=lambda line: line["time"]))
    if not are_all:
        raise unavailable("peer_unavailable", "A gateway that may know it does not answer.")
    message = (
        f"No request that you may see has exactly this id. Each gateway keeps the last {KEPT:,} "
        "that have ended, until it restarts. For older ones, set gateway.access_log."
    )
    raise Refusal(404, "request_not_found", message)
