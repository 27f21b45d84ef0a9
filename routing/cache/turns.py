"""A conversation's chain, from the pieces that vLLM hands to a chat template.

Every dialect is read into the same pieces, so two spellings of a conversation get one chain. Ids,
names of speakers and marks such as `cache_control` are left out: templates seldom write them.
"""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from .prompt import MAX_BLOCKS, Outline, PromptBuilder

Json = dict[str, Any]

# What an image or a sound is taken to weigh. Its real cost depends on the model.
MEDIA_BYTES = 2048
# A list is read item by item up to here. That is twice as many as get blocks of their own, so it
# changes only the last block's hash.
MAX_ITEMS = 2 * MAX_BLOCKS
# Claude Code begins its system prompt with this line, and changes its end at every request.
BILLING_LINE = "x-anthropic-billing-header"

# vLLM makes a developer's message the system's, unless the template knows the role.
_ROLES = {"system": 1, "developer": 1, "user": 3, "assistant": 4, "tool": 5}
_REASONING, _CALL = 6, 7
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_PARSED_ARGUMENTS = 2**16  # longer ones count as they are spelled


class Turns(PromptBuilder):
    __slots__ = ("_mark_ends", "_marks", "_opener", "_reply_start", "_room", "first_message")

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._reply_start: int | None = None
        self._room = 2 * MAX_ITEMS  # for the items of all lists together
        self._marks, self._mark_ends, self._opener = [seed, seed], [0, 0], seed
        self.first_message: int | None = None

    def set_options(self, effort: Any, others: Json) -> None:
        """These come before all else."""
        for position, value in enumerate((effort, others)):
            if value not in (None, {}):
                self.mix(canonical(value))
            self._marks[position] = self.last

    def mark(self) -> None:
        """Notes the end of one of the client's messages."""
        self._marks.append(self.last)
        self._mark_ends.append(self._size)

    def outline(self) -> Outline | None:
        if self.first_message is None:
            return None
        marks = array("Q", self._marks).tobytes()
        return Outline(marks, self._mark_ends, self.first_message, self._opener)

    def each(self, items: Any) -> Iterable[Any]:
        """A list's items, of which those past the limit become one block. Else the one value."""
        if type(items) is not list:
            return () if items is None else (items,)
        count = min(len(items), self._room, MAX_ITEMS)
        self._room -= count
        return items if count == len(items) else self._first(items, count)

    def _first(self, items: list[Any], count: int) -> Iterator[Any]:
        yield from items[:count]
        rest = canonical(items[count:])
        self.add_opaque(rest, len(rest))

    def say(self, role: Any, content: Any) -> None:
        """A message's content, as chat spells it."""
        if role == "assistant":
            if self._reply_start is None:
                self._reply_start = len(self._hashes)
        elif self._reply_start is not None:
            self.close_reply()
        if type(role) is str and role in _ROLES:
            self.last ^= _ROLES[role]
        else:
            self.mix(canonical(role))
        if self.opening is None and role == "user":
            self._apart = self._opener
        if type(content) is not str or (role == "system" and content.startswith(BILLING_LINE)):
            self.add_parts(content, role == "system")
        else:
            self.add(content.encode("utf-8", "surrogatepass"))
        if self._apart is not None:
            self.opening, self._opener, self._apart = len(self._hashes) - 1, self._apart, None

    def reason(self, text: Any) -> None:
        if text:
            self._add_to_reply(_REASONING, utf8(text) if type(text) is str else canonical(text))

    def call(self, name: Any, arguments: Any) -> None:
        """vLLM parses the arguments, so their spacing does not reach the template."""
        if type(arguments) is str and len(arguments) <= _PARSED_ARGUMENTS:
            arguments = _parsed(arguments)
        self._add_to_reply(_CALL, canonical([name, arguments or {}]))

    def offer(self, tools: list[Any]) -> None:
        """Each as `function` gives it. All that came before is the system text."""
        del self._marks[2:], self._mark_ends[2:]
        self.mark()
        if tools:
            self.add(canonical(tools))
        self.mark()

    def add_parts(self, content: Any, is_system: bool = False) -> None:
        """Texts that follow each other are one, as vLLM joins them with a line break."""
        texts, blocks = [], len(self._hashes)
        for part in self.each(content):
            if type(text := _text_of(part)) is str:
                if is_system and text.startswith(BILLING_LINE) and _is_chat_text(part):
                    text = text.partition("\n")[2]
                if text:
                    texts.append(text)
                continue
            if texts:
                self.add(utf8("\n".join(texts)))
                texts.clear()
            self._add_other_part(part)
        if texts or blocks == len(self._hashes):
            self.add(utf8("\n".join(texts)))

    def close_reply(self) -> None:
        if self._reply_start is not None:
            self.end_reply(self._reply_start)
            self._reply_start = None

    def _add_to_reply(self, kind: int, data: bytes) -> None:
        if self._reply_start is None:
            self._reply_start = len(self._hashes)
        self.last ^= kind
        self.add(data)

    def _add_other_part(self, part: Any) -> None:
        if type(part) is not dict:
            return self.add(canonical(part))
        if image := part.get("uuid") or part.get("image_url"):
            # Its `detail` does not reach the model.
            url = image.get("url") if type(image) is dict else image
            return self.add_opaque(canonical(url), MEDIA_BYTES)
        data = canonical({name: value for name, value in part.items() if name not in _MARKS})
        kind = str(part.get("type") or list(part))
        if any(word in kind for word in _MEDIA_WORDS):
            return self.add_opaque(data, MEDIA_BYTES)
        return self.add(data)


def read_turns(
    turns: Turns, messages: list[Any], tools: list[Any], read: Callable[[Turns, list[Any]], None]
) -> None:
    """Most templates write the tools after the system prompt."""
    start = 0
    for message in messages:
        if start == MAX_ITEMS or as_object(message).get("role") not in ("system", "developer"):
            break
        start += 1
    if start:
        read(turns, messages[:start])
    turns.offer(tools)
    turns.first_message = start
    read(turns, messages[start:] if start else messages)
    turns.close_reply()


def function(tool: Json, name: Any, parameters: Any) -> list[Any]:
    """What vLLM keeps of a tool."""
    return [
        name,
        tool.get("description"),
        parameters,
        tool.get("strict"),
        tool.get("defer_loading"),
    ]


def as_object(value: Any) -> Json:
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def canonical(value: Any) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except TypeError:  # lone surrogates, integers over 64 bits, very deep nesting
        try:
            return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
        except RecursionError:  # arguments, which the limit on a body's nesting does not see
            return b""


def _parsed(arguments: str) -> Any:
    try:
        return orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        return arguments


def _text_of(part: Any) -> Any:
    if type(part) is not dict:
        return part
    text = part.get("text")
    return part.get("refusal", part.get("thinking")) if text is None else text


def _is_chat_text(part: Any) -> bool:
    """vLLM leaves the billing line in Responses' `input_text`."""
    return type(part) is str or part.get("type") == "text"
