"""warmgate why"""

import argparse
import asyncio
import json
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from ..gateway.request_routes import PATH
from ..gateway.tenants.keys import KEYS_VARIABLE
from .bench.connect import headers
from .failure import BadUsage, Failure
from .listening import urls
from .story import duration, story
from .tables import print_table


def run(args: argparse.Namespace) -> None:
    if len(bases := urls([args.url], "--url")) != 1:
        raise BadUsage("--url needs one URL. Any gateway knows the requests of all.")
    if not (args.slowest or args.id.strip()):
        raise BadUsage("Give a request's id, from its answer's header x-request-id, or --slowest.")
    path = PATH if args.slowest else f"{PATH}/{quote(args.id.strip(), '', errors='replace')}"
    found = asyncio.run(_get(str(bases[0]).rstrip("/"), path))
    if args.json:
        print(json.dumps(found, indent=2))
    elif not args.slowest:
        print("\n".join(map(_printable, story(found))))
    elif found["data"]:
        headings = "REQUEST,START (UTC),TENANT,MODEL,FIRST TOKEN,QUEUED,WHOLE,MISS,OUTCOME".split(
            ","
        )
        print_table(headings, map(_row, found["data"]))
    else:
        print("No request has ended since the gateways started.")


async def _get(base: str, path: str) -> Any:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as session,
            session.get(URL(base + path, encoded=True), headers=headers()) as reply,
        ):
            body = await reply.json()
    except (aiohttp.ContentTypeError, json.JSONDecodeError):
        raise Failure(f"{base} is not a gateway. Give a gateway's URL with --url.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        why = f"{base} cannot be reached: {str(error) or 'it does not answer'}"
        raise Failure(f"{why}. Give a gateway's URL with --url.") from None
    if reply.status == 401:
        raise Failure(f"{base} needs an admin's key, or the tenant's own. Set {KEYS_VARIABLE}.")
    if not reply.ok:
        told = body.get("error")
        raise Failure(told["message"] if isinstance(told, dict) else f"{base} is not a gateway.")
    return body


def _row(line: dict[str, Any]) -> list[str]:
    first = line["first_token_seconds"]
    return [
        _printable(line["request_id"]),
        line["started"][11:19],
        line["tenant"] or "-",
        line["model"] or "-",
        duration(first) if first else "-",
        *map(duration, (line["queue_seconds"], line["seconds"])),
        line["cache_miss"]["reason"] if line["cache_miss"] else "-",
        line["error_code"] or line["outcome"],
    ]


def _printable(text: str) -> str:
    """A client chooses its request's id, which must not drive the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
