"""A cluster under load, as Prometheus, a browser and a terminal see it."""

import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateways import chat
from tests.support.processes import WARMGATE
from tests.support.ray_cluster import RayCluster
from tests.support.tenants import entry
from tests.support.waiting import require_program, wait_for

pytestmark = pytest.mark.slow
MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
KEY = "a-clients-key"
MARKUP = "<img src=x onerror=document.title='run'>"
SIM = {"source": "m", "engine": "sim"}


@pytest.fixture(scope="module")
def busy(network_once, launch_once):
    cluster = RayCluster(launch_once, network_once)
    cluster.add(gpus=2), cluster.add(gpus=2)
    models = [
        SIM | {"name": "m", "gpu": 0.4, "replicas": 2, "adapters": {"sql": "org/sql"}},
        SIM | {"name": "wide", "pipeline_parallel": 2, "gpu": 0, "cpus": 1},
        SIM | {"name": MARKUP, "gpu": 0, "engine_args": {"block_size": MARKUP}},
    ]
    routes = [{"name": "r", "to": {"m": 3, "sql": 1}, "fallback": ["wide"]}]
    tenants = [entry("team", models=["m"], limits={"cost_per_month": 1})]
    money = {"prices": {"m": {"prompt": 1}}, "tenants": tenants}
    env, store = {"WARMGATE_API_KEYS": KEY}, cluster.add_store()
    cluster.served = cluster.serve(*models, env=env, store=store, routes=routes, **money).ready()
    cluster.served.until_ready(3)
    cluster.until_ready()
    ending = threading.Event()

    cluster.http(cluster.head, "/v1/chat/completions", chat(model="sql"), key=KEY)

    def ask(host):
        while not ending.is_set():
            body = chat("Be brief. " * 200, "Why?", model="r", stream=True)
            cluster.http(host, "/v1/chat/completions", body, key=KEY)

    threads = [threading.Thread(target=ask, args=[host]) for host in cluster.hosts]
    for thread in threads:
        thread.start()
    yield cluster
    ending.set()
    for thread in threads:
        thread.join()


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(busy, launch):
    require_program("prometheus")
    (key := launch.folder / "key").write_text(KEY)
    config = (MONITORING / "prometheus.yml").read_text().replace("10.0.0.", "10.77.0.")
    config = config.replace("/etc/prometheus/warmgate.key", str(key)).replace("15s", "1s")
    (launch.folder / "prometheus.yml").write_text(config)
    shutil.copy(MONITORING / "alerts.yml", launch.folder)
    launch.start(
        *busy.head.prefix,
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        cwd=launch.folder,
    )

    def values(query):
        status, _, body = busy.http(
            busy.head, f"/api/v1/query?{urlencode({'query': query})}", port=9090
        )
        found = json.loads(body)["data"]["result"] if status == 200 else []
        return [float(one["value"][1]) for one in found if one["value"][1] != "NaN"]

    wait_for(lambda: values("up") == [1] * (2 + 3 + 1), explain=lambda: values("up"))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries = [q.replace("$model", "m").replace("$__rate_interval", "20s") for q in queries]
    names = re.findall(r"warmgate_\w+|up{.*?}", (MONITORING / "alerts.yml").read_text())
    assert len(queries) > 20 and len(names) > 8
    for query in [*queries, *names]:
        wait_for(lambda query=query: values(query), 30, lambda query=query: query)
    for hits in (query for query in queries if "_cached_" in query):
        wait_for(lambda hits=hits: 0.7 < values(hits)[0] <= 1, 30, lambda hits=hits: values(hits))


def test_only_a_key_opens_it(busy):
    for path in ("/status", "/status.json", "/metrics/targets", "/metrics/engines/m-0"):
        assert [busy.http(busy.head, path, key=key)[0] for key in (None, "x", KEY)] == [
            401,
            401,
            200,
        ]
    assert busy.http(busy.head, "/metrics/engines/../v1/models", key=KEY)[0] == 404
    assert busy.http(busy.head, "/metrics", port=8001, key=KEY)[0] == 401


def test_status_watch_keeps_up(busy, launch):
    watching = launch.start(*busy.head.prefix, WARMGATE, "status", "--watch")
    wait_for(lambda: len(re.findall(r"\nall +\d+ +\d+% +[\d.]+ s", watching.output)) >= 2)
    assert MARKUP in watching.output


def test_the_page(busy):
    require_program("chromium")
    asked, errors = [], []
    with busy.head.entered(), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(http_credentials={"username": "anyone", "password": KEY})
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(url := f"http://{busy.hosts[1].address}:8000/status")
        expect.set_options(timeout=60_000)
        for host, rank in zip(busy.hosts, range(2), strict=True):
            node = page.locator("#nodes article", has_text=host.address)
            expect(node).to_contain_text(f"wide-0 rank {rank}")
            expect(node).to_contain_text(re.compile(r"GPU 0m-\d . 0.4GPU 1free"))
        expect(page.locator("#totals")).to_contain_text(re.compile(r"rate[789]\d%.*token\d+"))
        expect(page.locator("#models h2", has_text=MARKUP)).to_be_visible()
        expect(page.locator("#models pre", has_text="invalid int value")).to_contain_text(
            "<img src"
        )
        expect(page.locator("#routes tr", has_text="sql")).to_contain_text("25% of conversations")
        expect(page.locator("#models .adapters")).to_contain_text("sql on m-")
        expect(page.locator("#usage")).to_contain_text("budget: team 0%")
        assert page.locator("img").count() == 0 and page.title() == "warmgate"

        [victim] = busy.served.replicas(model="wide")
        os.kill(victim["parts"][0]["pid"], signal.SIGSTOP)
        expect(page.locator("#models tr", has_text="wide-0")).to_contain_text("stuck")
        busy.served.process.kill()
        expect(page.locator("#warnings")).to_contain_text("The controller does not answer")
        expect(page.locator("#models tr", has_text="m-1")).to_contain_text("ready")
        expect(page.locator("#models h2").first).to_contain_text("unknown how many are wanted")
        browser.close()
    assert set(asked) == {url, f"{url}.json"} and not errors
