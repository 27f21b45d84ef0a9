"""A real Valkey or Redis, and what tests of usage share."""

import json
import signal

import pytest
import redis
import yaml

from tests.support.gateways import TOKEN
from tests.support.processes import warmgate
from tests.support.tenants import as_, entry, tenant
from tests.support.waiting import free_port, require_program, wait_for
from warmgate.gateway.store.store import open_store

PASSWORD = "s3cret/pass@word"
TENANTS = [tenant("a", admin=True, private_cache=False), tenant("b")]
TENANTS_IN_A_FILE = [entry("a", admin=True), entry("b")]
A, B = as_("a"), as_("b")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


class Server:
    def __init__(self, launcher, *options, program="valkey-server"):
        require_program(program)
        self._program = program
        self._launcher, self._options, self.port = launcher, options, free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", password=PASSWORD)
        self.start()

    def start(self):
        where = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self._launcher.folder]
        options = ["--save", "", "--requirepass", PASSWORD, *self._options]
        self.started = self._launcher.start(self._program, *where, *options)
        wait_for(lambda: "Ready to accept" in self.started.output, 20, lambda: self.started.output)

    def kill(self):
        self.started.process.send_signal(signal.SIGKILL)
        self.started.process.wait()


@pytest.fixture
def valkey(launch):
    """It keeps nothing on disk, so it comes back empty."""
    return Server(launch)


@pytest.fixture(scope="module")
def shared_valkey(launch_once):
    return Server(launch_once)


@pytest.fixture(scope="module")
def shared_redis(launch_once):
    return Server(launch_once, program="redis-server")


@pytest.fixture(params=["sqlite", "valkey", "redis"])
def server(request):
    if request.param == "sqlite":
        return None
    (found := request.getfixturevalue(f"shared_{request.param}")).client.flushall()
    return found


@pytest.fixture
def store_url(server):
    return server and server.url


@pytest.fixture
async def backend(store_url, tmp_path):
    """The store that the rig's gateways have, if they are given `store_url`."""
    yield (opened := open_store(store_url, tmp_path / "state/store.sqlite"))
    await opened.aclose()


def usage_report(*words, env=None):
    """By tenant and model, over all days: a test may run at midnight."""
    done = warmgate("usage", "--json", *words, env=env)
    assert done.returncode == 0, done.output
    totals = {}
    for row in json.loads(done.stdout)["usage"]:
        before = totals.get(key := (row["tenant"], row["model"]), [0] * 4)
        totals[key] = [total + row[name] for total, name in zip(before, COUNTS, strict=True)]
    return totals


def settings(launch, **sections):
    (file := launch.folder / "proxy.yaml").write_text(
        yaml.safe_dump({"tenants": TENANTS_IN_A_FILE, **sections})
    )
    return file


def two_gateways(launch, sims, file):
    ports = free_port(), free_port()
    peers = ",".join(f"http://127.0.0.1:{port}" for port in ports)
    urls = [sim.url for sim in sims]
    return [launch.proxy(urls, "-c", file, "--peer", peers, port=p, env=TOKEN) for p in ports]
