"""Real gateway processes and a real Valkey or Redis, which are killed, and `warmgate usage`."""

import asyncio
import json
import shutil
import signal

import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateways import CHAT, chat
from tests.support.processes import http, warmgate
from tests.support.stores import PASSWORD, TENANTS_IN_A_FILE, settings, two_gateways, usage_report
from tests.support.waiting import require_program, until, wait_for
from warmgate.gateway.store.store import open_store
from warmgate.gateway.store.usage import Usage

pytestmark = pytest.mark.slow


def sdk(gateway, key="sk-a"):
    return openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)


async def requests_in(store):
    return sum([one.requests for day in await store.days() for one in await store.read_usage(day)])


async def test_totals_are_exact_though_the_store_is_killed_under_load(launch, valkey):
    file = settings(launch, store=valkey.url)
    gateways = two_gateways(launch, [launch.sim("--sim-step-seconds", 0.001)], file)
    told, is_over = {(name, "m"): [0] * 4 for name in "ab"}, False

    async def client(gateway, name):
        async with sdk(gateway, f"sk-{name}") as asking:
            while not is_over:
                body = chat("Be brief. " * 20, f"Why {answered()}?", max_tokens=3)
                usage = (await asking.chat.completions.create(**body)).usage
                cached = usage.prompt_tokens_details.cached_tokens
                for at, n in enumerate((1, usage.prompt_tokens, cached, usage.completion_tokens)):
                    told[name, "m"][at] += n

    def answered():
        return sum(counts[0] for counts in told.values())

    store = open_store(valkey.url, launch.folder)
    clients = asyncio.gather(*(client(gateway, name) for gateway in gateways for name in "ab"))

    async def kill_and_restart(nth):
        goal = answered() + 20

        async def has_more():
            return await requests_in(store) >= goal

        await until(has_more)
        valkey.kill()
        await until(lambda: all(g.output.count("cannot be used") == nth for g in gateways))
        goal = answered() + 20
        await until(lambda: answered() > goal)
        status = http(f"{gateways[0].url}/status.json", key="sk-a")[2].decode()
        assert f"redis://127.0.0.1:{valkey.port}/0 cannot be used" in status
        valkey.start()
        await until(lambda: all(g.output.count("is back") == nth for g in gateways))
        assert all(PASSWORD not in text for text in (status, *(g.output for g in gateways)))

    await kill_and_restart(1)  # it comes back empty
    valkey.client.save()
    await kill_and_restart(2)  # and now with an old snapshot
    is_over = True
    await clients
    await store.aclose()
    wait_for(lambda: usage_report("-c", file) == told, 20, lambda: told)


async def test_a_gateway_that_is_killed_has_written_without_being_asked(launch, tmp_path):
    env, file = {"XDG_STATE_HOME": str(tmp_path)}, settings(launch)
    sim, store = (
        launch.sim("--sim-step-seconds", 0.001),
        open_store(None, tmp_path / "warmgate/store.sqlite"),
    )
    for life in (1, 2):
        gateway = launch.proxy([sim.url], "-c", file, env=env)
        stream = await sdk(gateway).chat.completions.create(**chat(stream=True, max_tokens=5))
        assert all([event.choices and not event.usage async for event in stream])

        async def is_written(life=life):
            return await requests_in(store) == life

        await until(is_written)
        gateway.process.send_signal(signal.SIGKILL)
    await store.aclose()
    [(requests, _, _, completion)] = usage_report(env=env).values()
    assert (requests, completion) == (2, 10)


async def test_the_report(launch, tmp_path, valkey):
    env = {"XDG_STATE_HOME": str(tmp_path), "PASSWORD": PASSWORD}
    nothing = warmgate("usage", "--json", env=env)
    assert json.loads(nothing.stdout) == {"usage": []} and "the very file" in nothing.stderr
    assert not (tmp_path / "warmgate").exists()
    store, name = open_store(valkey.url, tmp_path), "[red]x\x1b[0m"
    await store.write_usage("2026-01-02", "w", [Usage("b", "m", 1, 1200, 0, 5, 1)])
    await store.write_usage("2026-01-01", "w", [Usage("b", name, 2, 30, 4, 5), Usage("a", "m", 1)])
    await store.aclose()
    file = launch.file({"source": "m"}, store=valkey.url.replace(PASSWORD, "${PASSWORD}"))
    assert [
        line.split() for line in warmgate("usage", "-c", file, env=env).stdout.splitlines()
    ] == [
        "DAY TENANT MODEL REQUESTS PROMPT CACHED COMPLETION ESTIMATED".split(),
        "2026-01-01 a m 1 0 0 0 0".split(),
        f"2026-01-01 b {name!r} 2 30 4 5 0".split(),
        "2026-01-02 b m 1 1,200 0 5 1".split(),
        "total 4 1,230 4 10 1".split(),
    ]
    since = warmgate("usage", "-c", file, "--since", "2026-01-02", "--json", env=env)
    counts = {"prompt_tokens": 1200, "cached_tokens": 0, "completion_tokens": 5}
    row = {"tenant": "b", "model": "m", "day": "2026-01-02", "requests": 1, **counts, "cost": None}
    assert json.loads(since.stdout) == {"usage": [row | {"estimated_requests": 1}]}
    wrong = warmgate("usage", "--since", "yesterday")
    assert wrong.returncode == 2 and "YYYY-MM-DD" in wrong.stderr
    valkey.kill()
    away = warmgate("usage", "-c", file, env=env)
    assert away.returncode == 1 and f":{valkey.port}" in away.stderr and PASSWORD not in away.output


def test_the_page_shows_today_and_a_name_stays_text(launch, tmp_path):
    require_program("chromium")
    name = "<img src=x onerror=document.title='run'>"
    file = settings(launch, tenants=[TENANTS_IN_A_FILE[0] | {"name": name}])
    gateway = launch.proxy([launch.sim().url], "-c", file, env={"XDG_STATE_HOME": str(tmp_path)})
    answer = http(gateway.url + CHAT, chat("Why? " * 2000, max_tokens=2), "sk-a")[2]
    prompt = json.loads(answer)["usage"]["prompt_tokens"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(http_credentials={"username": "anyone", "password": "sk-a"})
        page.goto(f"{gateway.url}/status")
        cells = [name, "1", f"{prompt:,}", "0", "2"]
        expect(page.locator("#usage > article > table td")).to_have_text(cells, timeout=30_000)
        assert page.locator("img").count() == 0 and page.title() == "warmgate"
        browser.close()
