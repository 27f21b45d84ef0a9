"""The simulated model. A token is four bytes, and the next one depends only on the text so far."""

import json
from typing import Any

import xxhash

TOKEN_BYTES = 4
# With its space, each is four bytes, and one token in the usual vocabularies too.
WORDS = (
    "the and for are but not you all can had her was one our out day get has him his how man new "
    "now old see two way who boy did its let put say she too use sun sea sky red big far ago top"
).split()


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def count_tokens(text: bytes) -> int:
    return max(1, -(-len(text) // TOKEN_BYTES))


def generate(text: bytes, count: int) -> list[str]:
    state, tokens = xxhash.xxh3_64(text), []
    for _ in range(count):
        tokens.append(" " + WORDS[state.intdigest() % len(WORDS)])
        state.update(tokens[-1].encode())
    return tokens


def embed(text: bytes, dimensions: int) -> list[float]:
    raw = [xxhash.xxh3_64_intdigest(text, i) / 2**63 - 1 for i in range(dimensions)]
    length = sum(value * value for value in raw) ** 0.5
    return [value / length for value in raw]


def blocks(text: bytes, block_tokens: int, salt: str) -> list[int]:
    size, chain = block_tokens * TOKEN_BYTES, []
    last = xxhash.xxh3_64_intdigest(encode(salt))
    for start in range(0, len(text) - size + 1, size):
        chain.append(last := xxhash.xxh3_64_intdigest(text[start : start + size], last))
    return chain


def render_chat(body: dict[str, Any]) -> bytes:
    if not body["messages"]:
        raise ValueError("`messages` is empty")
    turns = [f"<{message['role']}>{_text(message.get('content'))}" for message in body["messages"]]
    if tools := body.get("tools"):
        turns.insert(0, f"<tools>{json.dumps(tools, sort_keys=True)}")
    if not body.get("continue_final_message"):
        turns.append("<assistant>")
    return encode("\n".join(turns))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or json.dumps(part) for part in content)
    return "" if content is None else str(content)


def prompts(value: Any) -> list[bytes]:
    """From text, token ids, or a list of either."""
    if not value:
        raise ValueError("the prompt is empty")
    batch = value if isinstance(value, list) and not isinstance(value[0], int) else [value]
    return [encode(one) if isinstance(one, str) else from_ids(one) for one in batch]


def to_ids(text: bytes) -> list[int]:
    return [int.from_bytes(text[i : i + TOKEN_BYTES]) for i in range(0, len(text), TOKEN_BYTES)]


def from_ids(ids: list[int]) -> bytes:
    return b"".join(one.to_bytes(TOKEN_BYTES).lstrip(b"\0") for one in ids)
