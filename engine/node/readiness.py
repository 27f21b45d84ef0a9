"""Whether an engine works. It is ready once it has produced something, not once /health says so."""

import http.client
import io
import json
import threading
import wave
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ...routing.balance.vllm_metrics import read_metrics
from ...routing.protocol.peer_messages import Reading

T = TypeVar("T")

_JSON = "application/json"
_HELLO = {"role": "user", "content": "Hello"}


class EngineFault(Exception):
    pass


class Repeated(Generic[T]):
    """A question that a busy engine may take long over, so it is asked in the background."""

    def __init__(self, ask: Callable[[], T]) -> None:
        self.answer: T | None = None  # the latest. None if the engine has failed to give it
        self._ask = ask
        self._thread = threading.Thread()

    def ask_again(self, seconds: float) -> bool:
        """Unless it is still under way. Returns whether the answer has come in that time."""
        if not (thread := self._thread).is_alive():
            thread = threading.Thread(target=self._run, daemon=True)
            thread.start()
            self._thread = thread
        thread.join(seconds)
        return not thread.is_alive()

    def _run(self) -> None:
        try:
            self.answer = self._ask()
        except (OSError, EngineFault):
            self.answer = None


class Probe:
    """Asks the engine on this node."""

    def __init__(self, address: tuple[str, int], token: str, model: str) -> None:
        self._address = address
        self._token = token
        self._model = model
        self.counters = Repeated(self._read_counters)
        self._trial = Repeated(self._try_routes)

    def check_ready(self) -> str:
        """Returns a route that works. Raises OSError while it starts, EngineFault if it cannot."""
        if self._ask("/health")[0] != 200:
            raise ConnectionError("not healthy yet")
        return self._try_routes()

    def warning(self, report_paths: Iterable[str]) -> str:
        """What our code in the engine could not set up."""
        answers = map(self._ask, report_paths)
        found = (json.loads(page).get("warning") for status, page in answers if status == 200)
        return ", and ".join(filter(None, found))

    def keep_trying(self) -> bool:
        """Keeps one request under way. Returns whether one was answered since the last call."""
        route, self._trial.answer = self._trial.answer, None
        self._trial.ask_again(0)
        return bool(route)

    def _try_routes(self) -> str:
        refusals = []
        for path, body in _first_requests(self._model):
            status, answer = self._ask(path, body, seconds=600)
            if status == 200:
                return path
            if status != 404:  # an engine has only the routes of its model's task
                refusals.append(f"{path} answers {status}: {answer[:300].decode(errors='replace')}")
        raise EngineFault(refusals[0] if refusals else "it has no route that warmgate can try")

    def _read_counters(self) -> Reading | None:
        status, page = self._ask("/metrics", seconds=60)
        return read_metrics(page.decode(errors="replace"), owned=0) if status == 200 else None

    def _ask(
        self, path: str, body: tuple[str, bytes] | None = None, seconds: float = 5
    ) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(*self._address, timeout=seconds)
        kind, data = body or (_JSON, None)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        try:
            connection.request("POST" if body else "GET", path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        except http.client.HTTPException as error:
            raise ConnectionError(repr(error)) from None
        finally:
            connection.close()


def _first_requests(model: str) -> Iterator[tuple[str, tuple[str, bytes]]]:
    for path, fields in (
        ("/v1/chat/completions", {"messages": [_HELLO], "max_tokens": 1}),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}),
        ("/v1/completions", {"prompt": [1], "max_tokens": 1}),  # for skip_tokenizer_init
        ("/v1/embeddings", {"input": "Hello"}),
        ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
        ("/classify", {"input": "Hello"}),
        ("/pooling", {"input": "Hello"}),
    ):
        yield path, (_JSON, json.dumps({"model": model, **fields}).encode())
    yield "/v1/audio/transcriptions", _silence()


def _silence() -> tuple[str, bytes]:
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(8_000))
    field = b"--part\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    body = field % (b'"max_completion_tokens"', b"4")
    body += field % (b'"file"; filename="silence.wav"', sound.getvalue()) + b"--part--\r\n"
    return "multipart/form-data; boundary=part", body
