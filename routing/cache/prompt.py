"""A prompt as a chain of block hashes: two prompts share a hash only if they agree up to it.

There is no tokenizer here, so sizes are in bytes of text.
"""

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest as hash64

# Blocks start small, to tell short prompts apart, and grow, to keep long prompts cheap.
SMALLEST_BLOCK = 512
LARGEST_BLOCK = 2048
# Bounds the work that one request can cause in the index. What lies beyond is one last block.
MAX_BLOCKS = 2048


class Outline(Struct, frozen=True, gc=False):
    """The chain's value after a chat's effort, options, system text, tools, and each message."""

    marks: bytes  # Eight bytes each.
    ends: list[int]
    first_message: int | None  # The client's index of the first message after the system text.
    opener: int  # A hash of the first user message alone, which no change before it alters.


class Prompt(Struct, frozen=True, gc=False):
    hashes: list[int]
    ends: list[int]  # bytes from the prompt's start to the end of each block
    replies: dict[int, int]  # a reply's first block -> the block after its last
    opening: int  # the last block of the first user message; without one, the first block
    is_text: bool  # False when sizes are guesses, as for images
    adapter: int = 0  # a hash of its name, if the engine must have one in a slot
    session: int = 0  # the hash of the name that the client gave its conversation, if any
    outline: Outline | None = None

    @property
    def size(self) -> int:
        return self.ends[-1] if self.ends else 0

    def size_of(self, blocks: int) -> int:
        return self.ends[blocks - 1] if blocks else 0

    def for_tenant(self, name: str) -> "Prompt":
        """For one with a private cache."""
        return self.for_adapter(f"\0{name}", self.adapter)

    def for_adapter(self, name: str, slot: int = 0) -> "Prompt":
        """An adapter shares its base model's replicas, but none of its cache."""
        salt = hash64(name.encode(errors="surrogatepass"))
        return replace(self, hashes=list(map(salt.__xor__, self.hashes)), adapter=slot)


NO_PROMPT = Prompt([], [], {}, 0, False)


class PromptBuilder:
    """Where a block ends depends only on what came before it, so prefixes keep their hashes."""

    __slots__ = ("_apart", "_ends", "_hashes", "_is_text", "_replies", "_size", "last", "opening")

    def __init__(self, seed: int) -> None:
        self.last = seed
        self.opening: int | None = None
        self._hashes: list[int] = []
        self._ends: list[int] = []
        self._replies: dict[int, int] = {}
        self._size = 0
        self._is_text = True
        self._apart: int | None = None  # A second chain, while one is wanted.

    def mix(self, data: bytes) -> None:
        """Makes every later hash depend on `data`, which takes no room in the cache."""
        self.last = hash64(data, self.last)

    def add(
        self, data: bytes, smallest: int = SMALLEST_BLOCK, largest: int = LARGEST_BLOCK
    ) -> None:
        if self._apart is not None:
            self._apart = hash64(data, self._apart)
        last, size, start, left = self.last, self._size, 0, len(data)
        while left > (step := largest if size > largest else smallest if size < smallest else size):
            self._hashes.append(last := hash64(data[start : start + step], last))
            self._ends.append(size := size + step)
            start += step
            left -= step
        self.last = last = hash64(data[start:] if start else data, last)
        self._size = size = size + left
        self._hashes.append(last)
        self._ends.append(size)

    def add_opaque(self, data: bytes, size: int) -> None:
        """One block by digest, for content whose bytes say nothing about its tokens."""
        self.mix(data)
        if self._apart is not None:
            self._apart = hash64(data, self._apart)
        self._size += size
        self._is_text = False
        self._hashes.append(self.last)
        self._ends.append(self._size)

    def end_reply(self, first_block: int) -> None:
        self._replies[first_block] = len(self._hashes)

    def build(self, outline: Outline | None = None) -> Prompt:
        hashes, ends, replies = self._hashes, self._ends, self._replies
        if len(hashes) > MAX_BLOCKS:
            del hashes[MAX_BLOCKS - 1 : -1], ends[MAX_BLOCKS - 1 : -1]
            replies = {first: end for first, end in replies.items() if end < MAX_BLOCKS}
        return Prompt(hashes, ends, replies, self.opening or 0, self._is_text, 0, 0, outline)
