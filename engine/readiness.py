"""Whether an engine works. It is ready once it has produced something, not once /health says so."""

import http.client
import io
import json
import wave
from collections.abc import Iterator

_JSON = "application/json"
_HELLO = {"role": "user", "content": "Hello"}


class EngineFault(Exception):
    pass


def ask(
    address: tuple[str, int],
    token: str,
    path: str,
    body: tuple[str, bytes] | None = None,
    seconds: float = 5,
) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(*address, timeout=seconds)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": body[0] if body else _JSON}
    try:
        connection.request("POST" if body else "GET", path, body[1] if body else None, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    except http.client.HTTPException as error:
        raise ConnectionError(repr(error)) from None
    finally:
        connection.close()


def check_ready(address: tuple[str, int], token: str, model: str) -> str:
    """Returns a route that works. Raises OSError while it starts, EngineFault if it cannot."""
    if ask(address, token, "/health")[0] != 200:
        raise ConnectionError("not healthy yet")
    refusals = []
    for path, body in _first_requests(model):
        status, answer = ask(address, token, path, body, seconds=600)
        if status == 200:
            return path
        if status != 404:  # an engine has only the routes of its model's task
            refusals.append(f"{path} answers {status}: {answer[:300].decode(errors='replace')}")
    raise EngineFault(refusals[0] if refusals else "it has no route that warmgate can try")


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
