"""GET /v1/usage: a tenant's own usage in one month."""

import asyncio
import time

from aiohttp import web

from .errors import Refusal, check_method, not_supported, unavailable
from .store import report
from .store.backend import StoreError
from .store.store import Store
from .store.usage import Usage

PATH = "/v1/usage"
_FRESH_SECONDS = 1.0


class UsageRoute:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = asyncio.Lock()  # However many ask, the store has room for other work.
        self._last: tuple[str, float, dict[str, list[Usage]]] = "", 0.0, {}

    async def answer(self, http: web.BaseRequest, tenant: str) -> web.Response:
        check_method(http, "GET", "HEAD")
        if not self._store.is_on:
            raise not_supported("No usage is kept here, so this route is", "It needs a store.")
        try:
            month = report.parse_month(
                http.query.get("month", time.strftime("%Y-%m", time.gmtime()))
            )
            by = report.parse_groups(http.query.get("by", ",".join(report.USUAL_GROUPS)))
            days = await self._read(month)
        except ValueError as error:
            raise Refusal(400, "invalid_value", f"In the query, {error}.") from None
        except StoreError:
            raise unavailable("store_unavailable", "The store cannot be used now.") from None
        own = {day: [one for one in rows if one.tenant == tenant] for day, rows in days.items()}
        body = report.as_json({"usage": report.grouped(own, by)})
        return web.Response(body=body, content_type="application/json")

    async def _read(self, month: str) -> dict[str, list[Usage]]:
        async with self._reading:
            if self._last[0] != month or time.monotonic() > self._last[1] + _FRESH_SECONDS:
                backend = self._store.backend
                names = [day for day in await backend.days() if day.startswith(month)]
                days = {day: await backend.read_usage(day) for day in names}
                self._last = month, time.monotonic(), days
            return self._last[2]
