"""How many tokens a stream has held, where it has ended before the engine said so."""

import re

from .resume.transcript import data_of
from .writer import Writer

_SAMPLE_BYTES = 2**16
_NOTED_IDS = re.compile(rb'^(?:\{"ids": )?\[([\d, ]+)\]', re.MULTILINE)
_REPEATS = re.compile(rb'"type": ?"response\.[\w.]+(?<!delta)"')
_TEXTS = re.compile(
    rb'"(?:content|reasoning|text|delta|thinking|partial_json|arguments)": ?"((?:[^"\\]|\\.)++)"'
)
# Tokenizers seldom join two of these, and mostly keep one whole.
_PIECES = re.compile(
    rb"(?:\\u....|[\xc0-\xff][\x80-\xbf]*){1,3}|(?:\\.|[^\w\s\x80-\xff])+|[A-Za-z_]+|\d{1,3}"
)


def tokens_in_stream(writer: Writer, events: int) -> int:
    """An event holds several with `stream_interval`, speculative decoding or a busy engine."""
    transcript = writer.transcript
    if transcript and (steps := _NOTED_IDS.findall(transcript.notes)):
        return b",".join(steps).count(b",") + 1
    sample = transcript.latest() if transcript and transcript.is_whole else writer.tail
    # Events of Responses that open or close a part repeat the request or the whole text.
    lines = (line for line in data_of(sample[-_SAMPLE_BYTES:]) if not _REPEATS.search(line))
    texts = [text for line in lines for text in _TEXTS.findall(line)]
    tokens = sum(max(1, len(_PIECES.findall(text))) for text in texts)
    return round(events * tokens / len(texts)) if texts else events
