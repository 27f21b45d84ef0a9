"""The `warmgate` command, as users run it."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import openai
import pytest
import yaml

from bench.family import Family
from bench.family import is_running as is_running
from bench.ray_hosts import BIN
from tests.support.waiting import free_port, wait_for

WARMGATE = str(BIN / "warmgate")


def warmgate(*words, env=None, prefix=(), program=WARMGATE, seconds=300, cwd=None):
    done = subprocess.run(
        [*prefix, program, *map(str, words)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=seconds,
        cwd=cwd,
    )
    done.output = done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.output
    return done


def http(url, body=None, key=None, seconds=120):
    """The status, the headers and the body."""
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=seconds)
    except urllib.error.HTTPError as error:
        reply = error
    except OSError:
        return None, {}, b""
    with reply:
        return reply.status, reply.headers, reply.read()


class Started(Family):
    def wait_for_output(self, text, seconds=120):
        def is_there():
            ended = self.process.poll() is not None
            assert text in self.output or not ended, self.output
            return text in self.output

        wait_for(is_there, seconds, lambda: self.output)

    def close(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill_family()


class Served(Started):
    entered = contextlib.nullcontext  # the host that it runs on

    def __init__(self, words, log, env=None, prefix=(), program=WARMGATE, cwd=None, ports=None):
        self.port, self.control_port = ports or (free_port(), free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        self._asking = {"env": env, "prefix": prefix, "program": program}
        ours = ["--port", self.port, "--control-port", self.control_port]
        super().__init__([*prefix, program, "serve", *ours, *words], log, env, cwd)

    def ready(self, seconds=120):
        self.wait_for_output("Ready ", seconds)
        return self

    def ask(self, *words):
        controller = f"http://127.0.0.1:{self.control_port}"
        return warmgate(*words, "--controller", controller, **self._asking)

    @property
    def token(self):
        return Path(os.environ["XDG_STATE_HOME"], f"warmgate/{self.control_port}.token").read_text()

    def status(self):
        """Asked directly: starting the command again and again would starve what we wait for."""
        with self.entered(), contextlib.suppress(FileNotFoundError):
            code, _, body = http(f"http://127.0.0.1:{self.control_port}/status", key=self.token)
            if code == 200:
                return json.loads(body)
        return {"nodes": [], "replicas": []}

    def replicas(self, **wanted):
        return [r for r in self.status()["replicas"] if wanted.items() <= r.items()]

    def wait(self, condition, seconds=120):
        return wait_for(condition, seconds, lambda: f"{self.output}\n{self.status()}")

    def until_ready(self, count, seconds=120):
        return self.wait(
            lambda: len(found := self.replicas(state="ready")) == count and found, seconds
        )

    def sdk(self, key="none", kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0)


class Launcher:
    def __init__(self, folder):
        self.folder, self._started = folder, []

    def _log(self):
        return self.folder / f"process-{len(self._started)}.log"

    def file(self, *models, name="warmgate.yaml", **sections):
        path = self.folder / name
        path.write_text(yaml.safe_dump({"models": list(models), **sections}))
        return path

    def serve(self, *words, **options):
        self._started.append(Served(words, self._log(), **options))
        return self._started[-1]

    def start(self, *command, **options):
        self._started.append(Started(command, self._log(), **options))
        return self._started[-1]

    def sim(self, *flags, port=None):
        port = port or free_port()
        sim = self.start(
            sys.executable, "-m", "warmgate.engine.sim", "serve", "m", "--port", port, *flags
        )
        sim.url, sim.port = f"http://127.0.0.1:{port}", port
        sim.wait_for_output("Simulating")
        return sim

    def proxy(self, upstreams, *words, port=None, **options):
        port = port or free_port()
        proxy = self.start(
            WARMGATE, "proxy", "--upstream", ",".join(upstreams), "--port", port, *words, **options
        )
        proxy.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: proxy.output.count(" serves ") >= len(upstreams), 60, lambda: proxy.output)
        return proxy

    def close(self):
        for started in reversed(self._started):
            started.close()


@pytest.fixture
def launch(tmp_path):
    with contextlib.closing(Launcher(tmp_path)) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def launch_once(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("module"))) as launcher:
        yield launcher
