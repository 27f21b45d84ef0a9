"""SQLite and a real Valkey or Redis behave alike, and the ledger keeps either in step."""

import asyncio
import sqlite3
import stat
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from tests.support.stores import PASSWORD, Server
from tests.support.virtual_time import in_virtual_time
from tests.support.waiting import free_port, until
from warmgate.gateway.dialects.chat import Tokens
from warmgate.gateway.store import conversations
from warmgate.gateway.store import ledger as ledger_module
from warmgate.gateway.store.backend import StoreError, Turn, Usage
from warmgate.gateway.store.files import FIRST_FILE
from warmgate.gateway.store.ledger import Ledger
from warmgate.gateway.store.store import Store, open_store
from warmgate.routing.protocol.table import ResponseSettings, Table

pytestmark = pytest.mark.slow
DAY, NOON = "2026-01-02", 1767355200.0
ODD = '"a",[b]:c\'; DROP TABLE usage; \n\\ é\U0001f600'
FORMAT_1 = Path(__file__).parent / "format_1"


def ledger_of(url, folder, now=lambda: NOON, on_read=lambda *_: None):
    store = Store(folder / "state")
    store.apply(Table(store=url, responses=ResponseSettings(1)))
    return Ledger(store, on_read, now)


async def test_a_write_can_be_repeated_or_come_late(backend):
    first, later = Usage(ODD, ODD, 1, 10, 2, 3, 0), Usage(ODD, ODD, 2, 10**15, 4, 6, 1)
    held = [await backend.write_usage(DAY, "w", [one]) for one in (first, later, later, first)]
    assert held == [1, 2, 2, 2]
    assert await backend.write_usage(DAY, "another", [first]) == 1
    assert await backend.write_usage("2026-01-03", "w", []) == 0
    assert await backend.read_usage(DAY) == [Usage(ODD, ODD, 3, 10**15 + 10, 6, 9, 1)]
    assert await backend.days() == [DAY] and await backend.read_usage("2026-01-03") == []


async def test_a_turn_lasts_as_long_as_the_last_response_after_it(backend):
    first, second = Turn("r1", "", b"\0one"), Turn("r2", "r1", b"two")
    await backend.write_response("a", Turn("alone", "", b""), b"alone", [], 0.5)
    await backend.write_response("a", first, b"first", [], 0.5)
    await backend.write_response("a", second, b"second", ["r1"], 3600)

    async def has_expired():
        await backend.remove_expired()
        return await backend.read_response("a", "r1") is None

    await until(has_expired)
    assert await backend.read_turns("a", "r2", 9) == [second, first]
    assert await backend.read_turns("a", "r2", 1) == [second]
    assert await backend.read_turns("a", "r1", 9) == await backend.read_turns("b", "r2", 9) == []
    await backend.remove_expired()
    await backend.write_response("a", late := Turn("late", "alone", b""), b"", ["alone"], 3600)
    assert await backend.read_turns("a", "late", 9) == [late]  # the expired turn has really gone


async def test_format_1_still_opens(store_url, backend, shared_valkey, tmp_path):
    """The samples were written by the first release with a store. Never change them."""
    if store_url:
        for line in (FORMAT_1 / "valkey.txt").read_text().splitlines():
            words = [bytes.fromhex(w[2:]) if w[:2] == "0x" else w for w in line.split(" ")]
            shared_valkey.client.execute_command(*words)
    else:
        (tmp_path / "state").mkdir()
        db = sqlite3.connect(tmp_path / "state" / FIRST_FILE)
        db.executescript((FORMAT_1 / "sqlite.sql").read_text())
        db.close()
    assert await backend.write_usage(DAY, "w", [Usage("a", "m", 3, 30, 8, 9, 1)]) == 3
    assert await backend.read_usage(DAY) == [Usage("a", "m", 4, 37, 8, 10, 1)]
    assert await backend.days() == [DAY]
    found = await conversations.read_conversation(backend, "a", "resp_2")
    assert (found.ids, found.missing) == (["resp_1", "resp_2"], "")
    assert [(one.input, one.output) for one in found.turns] == [
        (b'[{"role":"user","content":"%d"}]' % n, b'[{"type":"message"}]') for n in (1, 2)
    ]
    response = await conversations.read_response(backend, "a", "resp_1")
    assert response == b'{"id":"resp_1","output":[{"type":"message"}]}'


async def test_what_a_later_release_adds_is_kept(valkey, tmp_path):
    valkey.client.hset(f"warmgate:usage:{DAY}", '["a","m"]', "[1,1,1,1,1,77]")
    backend = open_store(valkey.url, tmp_path)
    await backend.write_usage(DAY, "w", [Usage("a", "m", 1, 2, 3, 4, 0)])
    assert await backend.read_usage(DAY) == [Usage("a", "m", 2, 3, 4, 5, 1)]
    assert valkey.client.hget(f"warmgate:usage:{DAY}", '["a","m"]') == b"[2,3,4,5,1,77]"
    await backend.aclose()


async def test_a_later_format_is_left_alone(store_url, backend, shared_valkey, tmp_path):
    await backend.check()
    if store_url:
        shared_valkey.client.set("warmgate:format", 2)
    else:
        sqlite3.connect(tmp_path / "state" / FIRST_FILE).execute("PRAGMA user_version = 2")
    for call in (backend.write_usage(DAY, "w", [Usage("a", "m", 1)]), backend.days()):
        with pytest.raises(StoreError, match=r"format 2, .* Upgrade warmgate"):
            await call


async def test_the_file_is_private_and_a_damaged_one_is_named(tmp_path):
    ledger = ledger_of(None, tmp_path)
    (tmp_path / "state").mkdir()
    (file := tmp_path / "state" / FIRST_FILE).write_text("not a database " * 99)
    ledger.add("a", "m", Tokens(5, 0, 1), False)
    await ledger.step()
    assert f"{file} cannot be used: file is not a database" in ledger.warnings[0]
    assert file.read_text().startswith("not a database")
    file.unlink()
    await ledger.step()
    assert ledger.today == (DAY, [Usage("a", "m", 1, 5, 0, 1)]) and not ledger.warnings
    assert {stat.S_IMODE(one.stat().st_mode) for one in file.parent.iterdir()} == {0o600}
    await ledger.close()


async def test_gateways_add_up_and_each_day_is_its_own(store_url, backend, tmp_path):
    now, heard = [NOON], []
    listeners = lambda *told: heard.append(told), lambda *_: None
    ledgers = [ledger_of(store_url, tmp_path, lambda: now[0], one) for one in listeners]
    for ledger in ledgers:
        for number in range(1500):
            ledger.add(f"t{number}", "m", Tokens(7, 1, 2), False)
    await asyncio.gather(*(ledger.step() for ledger in ledgers))
    await ledgers[0].step()
    assert heard[-1] == (DAY, {f"t{number}": 18 for number in range(1500)})
    now[0] += 86400 / 2
    ledgers[1].add("t0", "m", Tokens(1, 0, 1), True)
    await asyncio.gather(*(ledger.close() for ledger in ledgers))
    assert await backend.read_usage("2026-01-03") == [Usage("t0", "m", 1, 1, 0, 1, 1)]


async def test_a_server_that_goes_back_to_a_snapshot_is_told_again(valkey, tmp_path):
    ledger = ledger_of(valkey.url, tmp_path)
    for tenant in "aab":
        ledger.add(tenant, "m", Tokens(10, 0, 1), False)
        await ledger.step()
        if tenant == "a" and not (tmp_path / "dump.rdb").exists():
            valkey.client.save()
    valkey.kill()
    ledger.add("c", "m", Tokens(10, 0, 1), False)
    await ledger.step()
    assert ledger.unwritten == 1 and f"127.0.0.1:{valkey.port}" in ledger.problem
    valkey.start()
    await ledger.step(reads=False)
    assert {one.tenant: one.prompt_tokens for one in ledger.today[1]} == {"a": 20, "b": 10, "c": 10}
    assert not (ledger.unwritten or ledger.warnings)
    await ledger.close()


async def test_counts_are_kept_within_a_bound(valkey, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_ROWS", 2)
    now = [NOON]
    ledger = ledger_of(valkey.url, tmp_path, lambda: now[0])
    valkey.kill()
    for tenant in "abac":
        ledger.add(tenant, "m", Tokens(1, 0, 1), False)
    now[0] += 7 * 86400
    await ledger.step()
    assert (ledger.unwritten, ledger.dropped) == (3, 1)
    now[0] += 86400
    await ledger.step()
    assert (ledger.unwritten, ledger.dropped) == (0, 4) and "4 requests" in ledger.warnings[-1]
    await ledger.close()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("CONFIG SET requirepass another", "password"),
        ("CONFIG SET maxmemory 1", "maxmemory"),
        ("CONFIG SET min-replicas-to-write 1", "replicas"),
    ],
)
async def test_a_server_that_refuses_says_why(valkey, tmp_path, caplog, command, cause):
    valkey.client.execute_command(*command.split())
    ledger = ledger_of(valkey.url, tmp_path)
    ledger.add("a", "m", Tokens(1, 0, 1), False)
    await ledger.step()
    await ledger.close()
    assert cause in ledger.problem and ledger.problem in caplog.text
    assert PASSWORD not in caplog.text and "1 requests is lost" in caplog.text


async def test_tls(launch, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    files = ["--tls-cert-file", pem, "--tls-key-file", pem]
    Server(launch, "--tls-port", port, *files, "--tls-auth-clients", "no")
    url = f"valkeys://default:{PASSWORD}@127.0.0.1:{port}/3"
    doubting, trusting = (open_store(url + end, tmp_path) for end in ("", f"?ssl_ca_certs={ca}"))
    await trusting.check()
    with pytest.raises(StoreError, match="certificate verify failed"):
        await doubting.check()
    await asyncio.gather(doubting.aclose(), trusting.aclose())


@pytest.mark.parametrize(("rows", "reads"), [(1, 30), (1000, 6), (20_000, 2)])
@in_virtual_time
async def test_many_rows_are_read_more_seldom_and_written_as_often(rows, reads):
    calls = Counter()

    class Counting:
        async def write_usage(self, day, writer, totals):
            calls["write"] += 1
            return 1

        async def read_usage(self, day):
            calls["read"] += 1
            return [Usage("a", "m")] * rows

        async def remove_expired(self):
            pass

    ledger = Ledger(SimpleNamespace(is_on=True, backend=Counting()), lambda *_: None, lambda: NOON)
    ledger.add("a", "m", Tokens(5, 0, 1), False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ledger.keep_in_step(), 59.5)
    assert calls == {"write": 60, "read": reads}


async def test_without_a_store_tokens_are_counted_for_the_metrics_alone(tmp_path):
    ledger = Ledger(store := Store(tmp_path), lambda *_: None)
    for _ in range(1000):
        ledger.add("a", "m", Tokens(5, 2, 1), False)
    store.apply(Table(responses=ResponseSettings(1)))
    assert ledger.tokens() == {("a", "m"): [5000, 2000, 1000]} and not ledger.unwritten
