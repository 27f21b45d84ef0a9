"""What `serve` prints: each change of a replica or a node, and how to send a first request."""

import asyncio
import contextlib
import json
import shlex
import time

from ..engine.controller import Controller, Options
from ..engine.paths import log_folder
from ..engine.status import Status
from ..routing.table import DEFAULT_CONTROL_PORT
from .failure import Failure

_SAMPLES: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 32},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32},
    "/v1/rerank": {"query": "Hello!", "documents": ["Hi!", "Goodbye."]},
}


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone is no reason to stop serving
        print(text, flush=True)


class Progress:
    def __init__(self, controller: Controller, options: Options) -> None:
        self._controller = controller
        self._options = options
        self._started = time.monotonic()
        self._said: dict[str, str] = {}

    async def follow(self) -> None:
        announced = False
        while True:
            status = self._controller.status()
            if self._options.is_private and not announced:
                self._give_up_on_failure(status)
            self._say_changes(status)
            if not announced and self._is_up(status):
                announced = True
                say(self._welcome(status))
            await asyncio.sleep(0.5 if announced else 0.05)

    def _give_up_on_failure(self, status: Status) -> None:
        for replica in status.replicas:
            if replica.last_failure:
                folder = log_folder(self._options.control_port)
                raise Failure(
                    f"{replica.id} did not start. {replica.last_failure}\nIts log is in {folder}"
                )
        for node in status.nodes:
            if node.reason.startswith("its gateway") and "does not reach" not in node.reason:
                raise Failure(f"Cannot serve on this machine: {node.reason}")

    def _say_changes(self, status: Status) -> None:
        lines = {f"warning: {text}": "" for text in status.warnings}
        for node in status.nodes:
            is_trouble = node.reason and node.reason != "it is being checked"
            if is_trouble or f"node {node.name}" in self._said:
                lines[f"node {node.name}"] = f": {node.reason or 'it works again'}"
        for replica in status.replicas:
            if replica.last_failure:  # a replica is `failed` for too short a time to be seen
                lines[f"{replica.id}  failed"] = f": {replica.last_failure}"
            if replica.state != "failed":
                reason = f": {replica.reason}" if replica.reason else ""
                lines[replica.id] = f"  {replica.state}{reason}"
        for subject, text in lines.items():
            if self._said.get(subject) != text:
                say(f"[{time.monotonic() - self._started:4.0f} s] {subject}{text}")
        self._said = lines

    def _is_up(self, status: Status) -> bool:
        """On a cluster of others, some replicas may wait for ever."""
        if self._options.start_gateways and not any(node.ready for node in status.nodes):
            return False
        up = [r.state == "ready" and self._controller.is_reachable(r.id) for r in status.replicas]
        return all(up) if self._options.is_private else any(up)

    def _welcome(self, status: Status) -> str:
        port = self._options.control_port
        flag = "" if port == DEFAULT_CONTROL_PORT else f" --controller http://127.0.0.1:{port}"
        ending = "stops everything" if self._options.is_private else "stops only the controller"
        footer = f"`warmgate status{flag}` shows the replicas. Ctrl-C {ending}."
        url = next((node.gateway for node in status.nodes if node.ready), None)
        ready = [r for r in self._controller.replicas.values() if r.state == "ready" and r.run]
        if url is None or not ready or not ready[0].run:
            return f"\nReady for gateways on control port {port}.\n{footer}"
        name, path = ready[0].spec.name, ready[0].run.reports[0].route
        if path.startswith("/v1/audio"):
            body = f"-F model={shlex.quote(name)} -F file=@speech.wav"
        else:
            sample = json.dumps({"model": name, **_SAMPLES.get(path, {"input": "Hello!"})})
            body = f"-H 'Content-Type: application/json' \\\n    -d {shlex.quote(sample)}"
        if self._options.gateway_secrets:
            body = f'-H "Authorization: Bearer $YOUR_KEY" {body}'
        return f"\nReady at {url}/v1\n\n  curl {url}{path} {body}\n\n{footer}"
