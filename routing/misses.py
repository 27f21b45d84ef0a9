"""Why a prompt was not in the cache, by comparing it with the last of its conversation.

no earlier request is known ------------------------------> new
a part of the earlier one differs ------------------------> model_, system_, tools_ or
                                                            messages_changed
it only adds to it --+-- the engine found that part ------> no miss
                     +-- another replica holds it --------> elsewhere
                     `-- none does -----------------------> evicted
"""

from array import array
from collections import OrderedDict
from enum import Enum, StrEnum, auto

from msgspec import Struct

from .cache.prompt import Outline, Prompt
from .protocol.peer_messages import Turn

MOST_BYTES = 16 * 2**20
_BYTES_PER_ENTRY = 500
# An engine caches whole blocks only, and this is the size of the largest usual ones.
_BLOCK_TOKENS = 128
# Sizes are in bytes, and a token has more of those in some parts of a prompt than in others.
# So an engine's count overrules our picture of its cache only where the two are far apart.
_NEARLY_ALL, _FAR_LESS = 0.9, 0.5


class Reason(StrEnum):
    NEW = "new"
    MODEL_CHANGED = "model_changed"
    SYSTEM_CHANGED = "system_changed"
    TOOLS_CHANGED = "tools_changed"
    MESSAGES_CHANGED = "messages_changed"
    EVICTED = "evicted"
    ELSEWHERE = "elsewhere"


class Part(Enum):
    MODEL = auto()
    EFFORT = auto()
    OPTIONS = auto()  # Of the chat template.
    SYSTEM = auto()
    TOOLS = auto()
    MESSAGES = auto()


_HEAD = (Part.EFFORT, Part.OPTIONS, Part.SYSTEM, Part.TOOLS)
_REASONS = {
    Part.MODEL: Reason.MODEL_CHANGED,
    Part.TOOLS: Reason.TOOLS_CHANGED,
    Part.MESSAGES: Reason.MESSAGES_CHANGED,
}


class Change(Struct, frozen=True, gc=False):
    part: Part
    same_bytes: int = 0  # Before that part.
    message: int | None = None


class Found(Struct, frozen=True, gc=False):
    """How much of a prompt was in the cache. All are in tokens."""

    prompt: float
    expected: float  # By our picture of the replica's cache.
    told: float | None  # By the engine, if it says.

    @property
    def cached(self) -> float:
        return self.expected if self.told is None else self.told

    def lacks(self, wanted: float) -> bool:
        """Whether more than rounding is missing from the prompt's first so many tokens."""
        if wanted - self.cached <= _BLOCK_TOKENS:
            return False
        was_expected = wanted - self.expected <= _BLOCK_TOKENS
        return self.told is None or self.told < wanted * (
            _FAR_LESS if was_expected else _NEARLY_ALL
        )


class Miss(Struct, frozen=True, gc=False):
    reason: Reason
    tokens: int
    message: int | None = None


def outline_of(prompt: Prompt) -> Outline:
    """A prompt that is no chat has whole blocks in place of messages."""
    if prompt.outline:
        return prompt.outline
    head = [0] * len(_HEAD)
    marks = array("Q", head + prompt.hashes[:-1]).tobytes()
    return Outline(marks, head + prompt.ends[:-1], None, prompt.hashes[0])


def first_change(outline: Outline, turn: Turn, last: Turn) -> Change | None:
    """None if one of the two only adds to the other."""
    if turn.model != last.model:
        return Change(Part.MODEL)
    if turn.marks.startswith(last.marks) or last.marks.startswith(turn.marks):
        return None
    differing = int.from_bytes(turn.marks, "little") ^ int.from_bytes(last.marks, "little")
    at = ((differing & -differing).bit_length() - 1) // 64  # The mark with the lowest such bit.
    if at < len(_HEAD):
        return Change(_HEAD[at], outline.ends[at - 1] if at else 0)
    first = outline.first_message
    message = None if first is None else first + at - len(_HEAD)
    return Change(Part.MESSAGES, outline.ends[at - 1], message)


def miss_of(outline: Outline, turn: Turn, last: Turn | None, found: Found) -> Miss | None:
    """It says `evicted` also for a prefix that another replica holds, which the caller knows."""
    if found.expected >= found.prompt and not found.lacks(found.prompt):
        return None
    if last is None:
        return Miss(Reason.NEW, max(0, round(found.prompt - found.cached)))
    reusable = reusable_tokens(turn, last, found.prompt)
    change, tokens = first_change(outline, turn, last), max(0, round(reusable - found.cached))
    if change is None:
        return Miss(Reason.EVICTED, tokens) if found.lacks(reusable) else None
    if change.part in (Part.EFFORT, Part.OPTIONS) and not found.lacks(reusable):
        return None  # The model's template has no use for that option.
    # Templates write their options where the system text is.
    return Miss(_REASONS.get(change.part, Reason.SYSTEM_CHANGED), tokens, change.message)


def reusable_tokens(turn: Turn, last: Turn, prompt_tokens: float) -> float:
    return prompt_tokens * min(1.0, last.size / max(turn.size, 1))


class Conversations:
    """The last turn of each recent conversation. No key of one tenant finds another's."""

    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str, int], Turn] = OrderedDict()  # The oldest first.
        self._bytes = 0

    def last(self, tenant: str, keys: tuple[int, ...]) -> Turn | None:
        for key in keys:
            if (turn := self._turns.get((tenant, key))) and turn.size:
                return turn
        return None

    def add(self, turn: Turn) -> None:
        """One of no size takes back what its keys led to."""
        turns, size = self._turns, _BYTES_PER_ENTRY + len(turn.marks)
        for key in turn.keys:
            if old := turns.pop(name := (turn.tenant, key), None):
                self._bytes -= _BYTES_PER_ENTRY + len(old.marks)
            turns[name] = turn
            self._bytes += size
        while self._bytes > MOST_BYTES:
            self._bytes -= _BYTES_PER_ENTRY + len(turns.popitem(False)[1].marks)
