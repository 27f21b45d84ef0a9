"""A team's month: the OpenAI SDK over TLS, two gateway processes, Valkey and a strict provider."""

import asyncio
import csv
import datetime
import itertools
import json
import signal
import ssl
from collections import defaultdict
from decimal import Decimal

import openai
import pytest
import trustme
import yaml

from tests.support.gateways import TOKEN, chat
from tests.support.outside import PROVIDER_KEY, Issuer, Provider
from tests.support.processes import warmgate
from tests.support.waiting import free_port, until
from warmgate.routing.protocol.secrets import key_hash

pytestmark = pytest.mark.slow
TODAY = datetime.datetime.now(datetime.UTC).date()


def key(name, days=None):
    expires = {} if days is None else {"expires": TODAY + datetime.timedelta(days)}
    return {"name": name, "hash": key_hash(f"sk-{name}"), **expires}


async def test_the_csv_is_what_the_clients_were_told(rig, launch, valkey):
    issuer, provider = await Issuer().start(rig.stack), await Provider().start(rig.stack)
    (authority := trustme.CA()).configure_trust(trust := ssl.create_default_context())
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        launch.folder / "tls.pem"
    )
    prices = {"m": {"prompt": 200, "cached": 20, "completion": 600}}
    prices["hosted"] = {"prompt": 2.5, "cached": 0.25, "completion": 10}
    team = {"name": "=team", "groups": ["eng"], "models": ["assistant", "hosted"]}
    team |= {"keys": [key("old"), key("contractor", 5)], "limits": {"cost_per_month": 1}}
    settings = {
        "gateway": {"tls": {"cert": "tls.pem", "key": "tls.pem"}, "access_log": "access.log"},
        "store": valkey.url,
        "oidc": {"issuer": issuer.url, "audience": "warmgate"},
        "models": [{"name": "hosted", "url": provider.url, "source": "theirs", "key": "${KEY}"}],
        "routes": [
            {"name": "assistant", "to": "m", "fallback": ["hosted"], "fallback_after_seconds": 0.1}
        ],
        "prices": prices,
        "tenants": [team],
    }
    (file := launch.folder / "warmgate.yaml").write_text(yaml.safe_dump(settings))
    sim, ports, env = (
        launch.sim("--sim-step-seconds", 0.001),
        (free_port(), free_port()),
        TOKEN | {"KEY": PROVIDER_KEY},
    )
    words = (
        "-c",
        file,
        "--max-requests",
        1,
        "--peer",
        ",".join(f"127.0.0.1:{port}" for port in ports),
    )

    async def start():
        return [
            await asyncio.to_thread(launch.proxy, [sim.url], *words, port=p, env=env) for p in ports
        ]

    gateways, turns = await start(), itertools.cycle(ports)
    told = defaultdict(lambda: [0, 0, 0, 0, Decimal(0)])

    def sdk(secret):
        client = openai.DefaultAsyncHttpxClient(verify=trust)
        url = f"https://127.0.0.1:{next(turns)}/v1"
        return openai.AsyncOpenAI(base_url=url, api_key=secret, max_retries=0, http_client=client)

    def note(name, model, usage):
        counts = (
            1,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
        )
        price = {kind: Decimal(str(amount)) / 10**6 for kind, amount in prices[model].items()}
        cost = (counts[1] - counts[2]) * price["prompt"] + counts[2] * price["cached"]
        for at, amount in enumerate((*counts, cost + counts[3] * price["completion"])):
            told[name, model][at] += amount

    async def ask(name, secret=None, text="Be brief. " * 40):
        """The model that answered, or the error's code."""
        try:
            async with sdk(secret or f"sk-{name}") as client:
                body = chat(text, model="assistant", max_tokens=5)
                reply = await client.chat.completions.with_raw_response.create(**body)
        except openai.APIStatusError as error:
            return error.code
        note(name, model := reply.headers["x-warmgate-model"], reply.parse().usage)
        return model

    async def edit():
        file.write_text(yaml.safe_dump(settings))
        for gateway in gateways:
            gateway.process.send_signal(signal.SIGHUP)

    async def is_refused_twice(name):
        return [await ask(name), await ask(name)] == ["invalid_api_key"] * 2

    assert {await ask("old"), await ask("contractor"), await ask("oidc", issuer.token())} <= {
        "m",
        "hosted",
    }
    team["keys"] = [key("new"), key("contractor", -1)]
    await edit()
    await until(lambda: is_refused_twice("old"))
    assert await is_refused_twice("contractor")

    async with sdk("sk-new") as client:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        stream = await client.chat.completions.create(
            **chat(model="assistant", max_tokens=900, **options)
        )
        sim.process.send_signal(signal.SIGUSR1)  # It stands still, and so stays full.
        assert await ask("new") == "hosted"
        sim.process.send_signal(signal.SIGUSR1)
        note(
            "new",
            stream.response.headers["x-warmgate-model"],
            [one async for one in stream][-1].usage,
        )

    for number in range(200):
        if await ask("new", text=f"{number} " * 400) == "insufficient_quota":
            break
    spent = sum(row[4] for row in told.values())
    assert 1 <= spent < Decimal("1.2")
    for gateway in gateways:
        await asyncio.to_thread(gateway.close)
    prices["m"]["prompt"] = 1
    file.write_text(yaml.safe_dump(settings))
    gateways = await start()
    assert [await ask("new"), await ask("oidc", issuer.token())] == ["insufficient_quota"] * 2

    done = await asyncio.to_thread(
        warmgate, "usage", "-c", file, "--by", "tenant,key,model", "--csv", env=env
    )
    columns = "requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost"
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert {(r["key"], r["model"]): [Decimal(r[c]) for c in columns] for r in rows} == told
    assert {row["tenant"] for row in rows} == {"'=team"} and len(told) >= 5
    lines = map(json.loads, (launch.folder / "access.log").read_text().splitlines())
    assert {("oidc", "ada"), ("old", None)} <= {(line["key"], line["subject"]) for line in lines}
