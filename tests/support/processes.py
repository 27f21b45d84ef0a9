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
import psutil
import pytest
import yaml

from tests.support.waiting import free_port, wait_for

BIN = Path(sys.executable).parent
WARMGATE = str(BIN / "warmgate")
_MARK = "TEST_PROCESS_MARK"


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


def is_running(process):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Started:
    """A process of ours. All that it starts inherits a mark, however it is re-parented."""

    def __init__(self, command, log, env=None, cwd=None):
        self.log, self._mark = log, f"{os.getpid()}:{log}"
        # With SPT_NOENV, setting a process's title leaves its environment readable.
        env = os.environ | (env or {}) | {_MARK: self._mark, "SPT_NOENV": "1"}
        with open(log, "wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdout=file,
                stderr=file,
                start_new_session=True,
                cwd=cwd,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text, seconds=120):
        def is_there():
            ended = self.process.poll() is not None
            assert text in self.output or not ended, self.output
            return text in self.output

        wait_for(is_there, seconds, lambda: self.output)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and is_running(process):
                    found.append(process)
        return found

    def kill_family(self):
        while family := self.family():
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()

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
