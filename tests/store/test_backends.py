"""SQLite and a real Valkey or Redis behave alike, and the ledger keeps either in step."""

import asyncio
import sqlite3
import stat
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from tests.support.stores import PASSWORD, Server
from tests.support.virtual_time import in_virtual_time
from tests.support.waiting import free_port, until
from warmgate.gateway.store import conversations
from warmgate.gateway.store import ledger as ledger_module
from warmgate.gateway.store.backend import Gate, Space, StoreError, Turn
from warmgate.gateway.store.files import FIRST_FILE
from warmgate.gateway.store.ledger import Ledger
from warmgate.gateway.store.store import Store, open_store
from warmgate.gateway.store.usage import Usage
from warmgate.routing.protocol.table import ResponseSettings, Table

pytestmark = pytest.mark.slow
DAY, NOON = "2026-01-02", 1767355200.0
ODD = '"a",[b]:c\'; DROP TABLE usage; \n\\ é\U0001f600'
FORMAT_1 = Path(__file__).parent / "format_1"


def ledger_of(url, folder, now=lambda: NOON):
    store = Store(folder / "state")
    store.apply(Table(store=url, responses=ResponseSettings(1)))
    return Ledger(store, now)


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


async def test_format_1_still_opens(server, backend, tmp_path):
    """The samples were written by the first release with a store. Never change them."""
    if server:
        for line in (FORMAT_1 / "valkey.txt").read_text().splitlines():
            words = [bytes.fromhex(w[2:]) if w[:2] == "0x" else w for w in line.split(" ")]
            server.client.execute_command(*words)
    else:
        (tmp_path / "state").mkdir()
        db = sqlite3.connect(tmp_path / "state" / FIRST_FILE)
        db.executescript((FORMAT_1 / "sqlite.sql").read_text())
        db.close()
    assert await backend.read_usage(DAY) == [Usage("a", "m", 3, 27, 8, 7, 1)]
    assert await backend.write_usage(DAY, "new", [Usage("a", "m", 1, 10, 0, 3, 0, 5)]) == 1
    assert await backend.read_usage(DAY) == [Usage("a", "m", 4, 37, 8, 10, 1, 5)]
    assert await backend.days() == [DAY]
    found = await conversations.read_conversation(backend, "a", "resp_2")
    assert (found.ids, found.missing) == (["resp_1", "resp_2"], "")
    assert [(one.input, one.output) for one in found.turns] == [
        (b'[{"role":"user","content":"%d"}]' % n, b'[{"type":"message"}]') for n in (1, 2)
    ]
    response = await conversations.read_response(backend, "a", "resp_1")
    assert response == b'{"id":"resp_1","output":[{"type":"message"}]}'


async def test_what_a_later_release_adds_is_kept(valkey, tmp_path):
    day, names = f"warmgate:counts:{DAY}", '["a","m",""]'
    valkey.client.hset(day, mapping={"rows": 1, 1: names, names: "[1,1,1,1,1,0,0,0,0,77]"})
    backend = open_store(valkey.url, tmp_path)
    await backend.write_usage(DAY, "w", [Usage("a", "m", 1, 2, 3, 4, 0)])
    assert await backend.read_usage(DAY) == [Usage("a", "m", 2, 3, 4, 5, 1)]
    assert valkey.client.hget(day, names) == b"[2,3,4,5,1,0,0,0,0,77]"
    await backend.aclose()


async def test_a_later_format_is_left_alone(server, backend, tmp_path):
    await backend.space("a")
    if server:
        server.client.set("warmgate:format", 2)
    else:
        sqlite3.connect(tmp_path / "state" / FIRST_FILE).execute("PRAGMA user_version = 2")
    for call in (backend.write_usage(DAY, "w", [Usage("a", "m", 1)]), backend.days()):
        with pytest.raises(StoreError, match=r"format 2, .* Upgrade warmgate"):
            await call


async def test_the_file_is_private_and_a_damaged_one_is_named(tmp_path):
    ledger = ledger_of(None, tmp_path)
    (tmp_path / "state").mkdir()
    (file := tmp_path / "state" / FIRST_FILE).write_text("not a database " * 99)
    ledger.add(Usage("a", "m", 1, 5, 0, 1))
    await ledger.step()
    assert f"{file} cannot be used: file is not a database" in ledger.warnings[0]
    assert file.read_text().startswith("not a database")
    file.unlink()
    await ledger.step()
    assert ledger.today == (DAY, [Usage("a", "m", 1, 5, 0, 1)]) and not ledger.warnings
    assert {stat.S_IMODE(one.stat().st_mode) for one in file.parent.iterdir()} == {0o600, 0o700}
    await ledger.close()


async def test_gateways_add_up_and_each_day_is_its_own(store_url, backend, tmp_path):
    now = [NOON]
    ledgers = [ledger_of(store_url, tmp_path, lambda: now[0]) for _ in range(2)]
    for ledger in ledgers:
        await ledger.step()  # Of two that make an SQLite file at once, one has to try again.
        for number in range(1500):
            ledger.add(Usage(f"t{number}", "m", 1, 7, 1, 2))
    await asyncio.gather(*(ledger.step() for ledger in ledgers))
    await ledgers[0].step()
    assert ledgers[0].spending.tokens == {f"t{number}": 18 for number in range(1500)}
    now[0] += 86400 / 2
    ledgers[1].add(Usage("t0", "m", 1, 1, 0, 1, 1))
    await asyncio.gather(*(ledger.close() for ledger in ledgers))
    assert await backend.read_usage("2026-01-03") == [Usage("t0", "m", 1, 1, 0, 1, 1)]


async def test_a_server_that_goes_back_to_a_snapshot_is_told_again(valkey, tmp_path):
    ledger = ledger_of(valkey.url, tmp_path)
    for tenant in "aab":
        ledger.add(Usage(tenant, "m", 1, 10, 0, 1))
        await ledger.step()
        if tenant == "a" and not (tmp_path / "dump.rdb").exists():
            valkey.client.save()
    valkey.kill()
    ledger.add(Usage("c", "m", 1, 10, 0, 1))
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
        ledger.add(Usage(tenant, "m", 1, 1, 0, 1))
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
    ledger.add(Usage("a", "m", 1, 1, 0, 1))
    await ledger.step()
    await ledger.close()
    assert cause in ledger.problem and ledger.problem in caplog.text
    assert PASSWORD not in caplog.text and "1 requests waits for it" in caplog.text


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
    await trusting.space("a")
    with pytest.raises(StoreError, match="certificate verify failed"):
        await doubting.space("a")
    await asyncio.gather(doubting.aclose(), trusting.aclose())


@pytest.mark.parametrize(("rows", "reads"), [(1, 30), (1000, 6), (20_000, 2)])
@in_virtual_time
async def test_many_rows_are_read_more_seldom_and_written_as_often(rows, reads):
    calls = Counter()

    class Counting:
        name = "counting"

        async def write_usage(self, day, writer, totals):
            calls["write"] += 1
            return 1

        async def read_usage(self, day):
            calls["read"] += 1
            return [Usage("a", "m")] * rows

    store = SimpleNamespace(is_on=True, backend=Counting(), state_folder=Path("/none"))
    store.has_budgets = False
    ledger = Ledger(store, lambda: NOON)
    ledger._adopted_for = "counting"  # A thread would not follow virtual time.
    ledger.add(Usage("a", "m", 1, 5, 0, 1))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ledger.keep_in_step(), 59.5)
    assert calls == {"write": 60, "read": reads}


async def test_without_a_store_tokens_are_counted_for_the_metrics_alone(tmp_path):
    ledger = Ledger(store := Store(tmp_path))
    for _ in range(1000):
        ledger.add(Usage("a", "m", 1, 5, 2, 1))
    store.apply(Table(responses=ResponseSettings(1)))
    assert ledger.totals() == [Usage("a", "m", 1000, 5000, 2000, 1000)] and not ledger.unwritten


async def test_keys_have_rows_of_their_own_and_a_large_cost_is_exact(backend):
    cost = 10**23 + 999_999_999
    rows = [Usage("a", "m", 1, priced_requests=1, cost=cost, key=key) for key in ("", ODD)]
    for writer in "vw":
        await backend.write_usage(DAY, writer, rows)
    await backend.write_usage(DAY, "w", [Usage("a", "m", 2, priced_requests=2, cost=cost + 1)])
    found = {one.key: one.cost for one in await backend.read_usage(DAY)}
    assert found == {"": 2 * cost + 1, ODD: 2 * cost}


async def test_no_evicted_key_doubles_a_count(valkey, tmp_path):
    ledger = ledger_of(valkey.url, tmp_path)
    ledger.add(Usage("a", "m", 1, 10))
    await ledger.step()
    for key in list(valkey.client.scan_iter()):
        valkey.client.delete(key)
        await ledger.step()
        assert ledger.today[1] == [Usage("a", "m", 1, 10)], key
    await ledger.close()


async def test_a_closed_day_keeps_only_its_sums(valkey, tmp_path):
    backend, day = open_store(valkey.url, tmp_path), f"warmgate:counts:{DAY}"
    for writer in range(9):
        await backend.write_usage(DAY, str(writer), [Usage("a", "m", 1)])
    valkey.client.zincrby("warmgate:open_days", -10 * 86400, day)
    await backend.write_usage("2026-01-12", "w", [Usage("a", "m", 1)])
    assert valkey.client.hlen(day) == 3 and await backend.read_usage(DAY) == [Usage("a", "m", 9)]
    await backend.aclose()


async def test_counts_outlive_restarts_while_the_store_is_away(valkey, tmp_path):
    first = ledger_of(valkey.url, tmp_path)
    first.add(Usage("a", "m", 1, 10))
    await first.step()
    valkey.client.save()
    valkey.kill()
    first.add(Usage("a", "m", 1, 20))
    await first.step()  # It is never closed, as after kill -9.
    second = ledger_of(valkey.url, tmp_path)
    await second.step()
    assert second.spending.tokens == {"a": 30} and second.unwritten == 1
    second.add(Usage("a", "m", 1, 40))
    await second.close()
    stranger = ledger_of(valkey.url.replace("/0", "/1"), tmp_path)
    valkey.start()
    for ledger, rows in (
        (stranger, []),
        (ledger_of(valkey.url, tmp_path), [Usage("a", "m", 3, 70)]),
    ):
        await ledger.step()
        assert ledger.today[1] == rows
        await ledger.close()
    assert not list((tmp_path / "state/unwritten").iterdir())
    await first.close()


async def test_a_demoted_server_is_left(launch, valkey, tmp_path):
    primary, pipes = [valkey], []

    async def pipe(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        there = await asyncio.open_connection("127.0.0.1", primary[0].port)
        pipes.append(asyncio.gather(pipe(reader, there[1]), pipe(there[0], writer)))

    async with await asyncio.start_server(forward, "127.0.0.1", port := free_port()):
        backend = open_store(valkey.url.replace(str(valkey.port), str(port)), tmp_path)
        await asyncio.gather(*(backend.space("a") for _ in range(20)))
        primary[0] = Server(launch)
        valkey.client.replicaof("127.0.0.1", primary[0].port)
        await asyncio.gather(*(backend.space("a") for _ in range(20)))
        assert primary[0].client.get("warmgate:format") == b"1"
        await backend.aclose()
        await asyncio.gather(*pipes)


async def test_a_tenants_bytes_follow_writes_deletions_and_expiry(backend):
    async def kilobytes(tenant="a"):
        await backend.remove_expired()
        return (await backend.space(tenant)).own // 10_000 * 10

    for _ in range(2):
        await backend.write_response("a", Turn("r1", "", bytes(10_000)), bytes(20_000), [], 0.5)
    await backend.write_response("a", Turn("r2", "r1", bytes(40_000)), b"", ["r1"], 3600)
    assert await kilobytes("b") == 0

    async def only_turns_are_left():
        return await kilobytes() == 50

    await until(only_turns_are_left)
    assert await backend.delete_response("a", "r2") and await kilobytes() == 10


@pytest.mark.parametrize(
    ("space", "allows"),
    [
        ((40, 60, 6400), True),
        ((4000, 60, 6400), False),
        ((4000, 4020, 6400), True),
        ((0, 0, 6400), True),
        ((4000, -5, 0), True),
    ],
)
def test_a_tenant_holds_no_more_than_stays_free(space, allows):
    assert Space(*space).allows(10) == allows


@in_virtual_time
async def test_a_queue_is_not_the_stores_fault_and_silence_is_waited_out_once():
    gate, loop = Gate(2), asyncio.get_running_loop()

    async def use(seconds):
        async with gate.enter():
            await asyncio.sleep(seconds)

    await asyncio.gather(*(use(1) for _ in range(50)))
    began = loop.time()
    errors = await asyncio.gather(*(use(99) for _ in range(50)), return_exceptions=True)
    assert {type(one) for one in errors} == {StoreError} and loop.time() - began == pytest.approx(3)
    await use(1)


async def test_expired_prompts_leave_a_file_that_is_no_longer_used(tmp_path):
    backend = open_store(None, file := tmp_path / FIRST_FILE)
    for number in range(2500):
        await backend.write_response("a", Turn(str(number), "", b"a secret"), b"", [], 0)
    sweeping = asyncio.create_task(Store(tmp_path).keep_others_swept())
    await until(lambda: all(b"a secret" not in one.read_bytes() for one in tmp_path.iterdir()))
    assert sqlite3.connect(file).execute("SELECT count(*) FROM turns").fetchone() == (0,)
    sweeping.cancel()
    await backend.aclose()


@pytest.mark.parametrize("steps", [1, 20, 60, 120])
async def test_an_old_file_opens_after_its_upgrade_was_cut_short(tmp_path, steps):
    (db := sqlite3.connect(file := tmp_path / FIRST_FILE)).executescript(
        (FORMAT_1 / "sqlite.sql").read_text()
    )
    script = (
        "import os, sqlite3; from warmgate.gateway.store.sqlite import _SCHEMA;"
        f"db = sqlite3.connect({str(file)!r});"
        f"db.set_progress_handler(lambda: os._exit(9), {steps}); db.executescript(_SCHEMA)"
    )
    subprocess.run([sys.executable, "-c", script])
    [(size,)] = db.execute(
        "SELECT sum(length(items) + length(response)) FROM turns JOIN responses USING (id)"
    )
    backend = open_store(None, file)
    assert await backend.read_usage(DAY) == [Usage("a", "m", 3, 27, 8, 7, 1)]
    assert (await backend.space("a")).own == size
    await backend.aclose()
