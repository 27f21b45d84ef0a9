"""Prices, budgets and reports."""

import asyncio
import csv
import json
import time
from decimal import Decimal

import pytest

from tests.support.dialects import compact
from tests.support.gateways import chat
from tests.support.outside import USAGE
from tests.support.stores import A, B
from tests.support.tenants import entry, tenant
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.gateway.store import report
from warmgate.gateway.store.files import FIRST_FILE
from warmgate.gateway.store.ledger import Ledger
from warmgate.gateway.store.store import Store, open_store
from warmgate.gateway.store.usage import Usage
from warmgate.routing.protocol.prices import UNITS, Price, as_money, rates_of
from warmgate.routing.protocol.table import Table

PRICES = {"prices": {"m": Price(prompt=0.1, cached=0.01, completion=0.7)}}
COST = Decimal("0.0000509")  # Of USAGE.
HASH = entry("a")["keys"][0]


def budget(amount):
    return [tenant("a", limits={"cost_per_month": amount}), tenant("b")]


def test_a_million_small_costs_add_up_exactly():
    assert as_money(10**6 * rates_of(Price(0.1, 0.2)).cost(1, 0, 1)) == Decimal("0.3")
    assert report.as_json([as_money(n) for n in (0, 1, 100 * UNITS)]) == b"[0,1E-12,100]"
    assert as_money(rates_of(Price(audio_hour=0.36)).cost(0, 0, 0, 60)) == Decimal("0.006")


@pytest.mark.parametrize("name", ["=1+1", " +1", "-1", "@a", "\t=1", "a;=1", 'a",=1\n=2'])
def test_no_name_becomes_a_formula(name):
    rows = report.grouped({"2026-01-02": [Usage(name, "m", 1)]}, ["tenant"])
    [_, [cell, *counts]] = csv.reader(report.as_csv(rows, ["tenant"]).splitlines(keepends=True))
    assert cell.replace("'", "") == name and counts == ["1", "0", "0", "0", "0", "0", ""]
    assert not any(
        part.lstrip().startswith(tuple("=+-@")) for part in cell.replace(";", "\n").split("\n")
    )


async def test_a_burst_cannot_pass_a_budget_and_a_tenant_reads_only_its_own(rig, engine):
    engine.answer = lambda seen: asyncio.sleep(0.02, seen.send(whole(compact({"usage": USAGE}))))
    gateways = await rig.peers(2, engine, tenants=budget(0.001), sections=PRICES)
    body = chat("four" * 500, max_tokens=7)
    await gateways[0].post(headers=B)
    codes = set()
    while "insufficient_quota" not in codes:
        burst = await asyncio.gather(*(gateways[n % 2].post(body, headers=A) for n in range(60)))
        codes = {reply.error["code"] for reply in burst if not reply.ok}
    served = len(engine.seen) - 1
    assert 20 <= served <= 22

    async def is_reported():
        reply = await gateways[1].get("/v1/usage?by=tenant,key", headers=A)
        rows = json.loads(reply.body, parse_float=Decimal)["usage"]
        return [(r["tenant"], r["key"], r["cost"]) for r in rows] == [
            ("a", HASH[:15], served * COST)
        ]

    await until(is_reported)
    assert await gateways[0].metric("budget_used_ratio", tenant="a") > 1
    assert (await gateways[0].get("/v1/usage?month=May", headers=A)).status == 400


async def test_a_budget_starts_from_its_own_months_earlier_days(tmp_path):
    backend = open_store(None, tmp_path / FIRST_FILE)
    for day in ("2025-12-31", "2026-01-01", "2026-01-09", "2026-01-10"):
        await backend.write_usage(day, "w", [Usage("a", "m", 1, 5, priced_requests=1, cost=7)])
    (store := Store(tmp_path)).apply(Table(tenants=tuple(budget(1))))
    now = [time.mktime((2026, 1, 10, 12, 0, 0, 0, 0, 0)) - time.timezone]
    await (ledger := Ledger(store, lambda: now[0])).step()
    assert (ledger.spending.costs, ledger.spending.tokens) == ({"a": 21}, {"a": 5})
    now[0] += 22 * 86400
    await ledger.step()
    assert not ledger.spending.costs
    await asyncio.gather(ledger.close(), backend.aclose())


async def test_a_budget_never_gets_a_model_without_a_price(rig):
    engine = await rig.upstream(models=["m"]), await rig.upstream(models=["free"])
    gateway = await rig.gateway(*engine, tenants=budget(1), sections=PRICES)
    replies = [await gateway.post(chat(model="free"), headers=who) for who in (A, B)]
    assert replies[0].error["code"] == "no_price" and replies[1].ok


BUDGET = f"tenants: [{{name: a, keys: ['{HASH}'], limits: {{cost_per_month: 5}}, models: %s}}]"
HOSTED = "  - {name: far, source: x, url: 'https://a.example/v1'}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prices: {other: {prompt: 1}}", "has no model other"),
        ("prices: {nick: {prompt: 1}}", "the model that answers"),
        ("prices: {m: {prompt: 0.0000001}}", "six decimals"),
        ("prices: {m: {prompt: $1}}", "write a number"),
        ("prices: {m: {prompt: -1}}", "write a number from 0"),
        (BUDGET % "[nick]", "no price: m"),
        (HOSTED + "prices: {m: {}}\n" + BUDGET % "[m, far]", "no price: far"),
        (
            HOSTED
            + "prices: {m: {}}\nroutes: [{name: r, to: m, fallback: [far]}]\n"
            + BUDGET % "[r]",
            "",
        ),
        ("store: none\nprices: {m: {}}\n" + BUDGET % "[m]", "`cost_per_month` needs a store"),
        ("  - {source: x, url: 'https://u:hunter2@a.example'}", "cannot hold a password"),
        ("  - {source: x, url: 'https://a.example/v1/chat/completions'}", "base URL"),
        ("  - {source: x, url: a.example, key: hunter2}", "base URL"),
        ("  - {source: x, url: 'https://a.example', replicas: 2}", "takes only name"),
        (
            "oidc: {issuer: 'http://a.example', audience: w}\ntenants: [{name: a, groups: [g]}]",
            "https://",
        ),
        ("tenants: [{name: a, groups: [g]}]", "needs the section `oidc`"),
        (f"tenants: [{{name: a, keys: [{{hash: '{HASH}', expires: 31.3.2027}}]}}]", "YYYY-MM-DD"),
        (f"tenants: [{{name: a, keys: [{{hash: '{HASH}', expires: }}]}}]", "YYYY-MM-DD"),
        ("tenants: [{name: a, keys: [{name: k, hash: hunter2}]}]", "only a key's hash"),
    ],
)
def test_mistakes_in_the_file(tmp_path, text, message):
    (file := tmp_path / "f.yaml").write_text(
        f"models:\n  - {{source: m, aliases: [nick]}}\n{text}\n"
    )
    if not message:
        assert load_config(file).hosted[0].source == "x"
        return
    with pytest.raises(FileError, match=message) as raised:
        load_config(file)
    assert "hunter2" not in str(raised.value)
