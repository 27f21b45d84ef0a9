"""From a request's body to the few facts that routing needs. The body itself is left alone."""

import contextlib
import gc
import itertools
import json
import math
import re
from typing import Any, BinaryIO, cast
from urllib.parse import unquote_plus

import msgspec
import orjson
from msgspec import Struct
from python_multipart.multipart import Field, File, create_form_parser

from ...routing.cache.conversation import read_conversation
from ...routing.cache.key import read_prompt, read_unparsed
from ...routing.cache.prompt import NO_PROMPT, Prompt
from .. import skim
from ..dialects.responses import Responses
from ..errors import Refusal, over_limit
from ..routes import Route
from .media import Media, check_no_media, read_media
from .references import check_references

# Past this a body is skimmed, and its prompt is taken to be its bytes.
MAX_PARSED_VALUES = 2**19
# vLLM's server takes a thousand fields and a thousand files.
MAX_FORM_PARTS = 2000
_MOST_AUDIO_SECONDS = 86400
_VALUES_PER_PART = 512  # that take as long to read
_REFERENCE = re.compile(rb'"type":\s*"(?:item_reference|compaction\w*)"|"file_id":\s*"[\w-]+"')
NOTED_FIELDS = frozenset(skim.Fields.__struct_fields__)


class Summary(Struct, frozen=True, gc=False):
    model: str | None
    streamed: bool
    prompt: Prompt
    fields: dict[str, Any] = {}  # those of `NOTED_FIELDS` that a JSON body has
    conversation: int | None = None  # only while a route splits
    has_choices: bool = False  # several, each with a finish reason of its own
    media: Media | None = None
    max_tokens: int = 0  # 0: the request sets no limit for its answer.
    audio_seconds: int = 0
    wants_prompt_scores: bool = False  # So an engine computes it all, whatever it has cached.


class ReadOptions(Struct, frozen=True, gc=False):
    """How a body is to be read."""

    content_type: bytes  # of a form
    seed: int
    nesting: int
    splits: bool = False  # Some route does, so conversations must be told apart.
    owner: str = ""  # of the media in it, where there are tenants


def work_for(route: Route, piece: bytes, content_type: str) -> int:
    """The most that a piece of a body can cost beyond its length, as a number of JSON values."""
    if route.upload:
        return _VALUES_PER_PART * _most_parts(piece, content_type)
    return skim.most_values(piece)


def summarize(route: Route, body: bytes, options: ReadOptions) -> Summary:
    if route.upload:
        return _summarize_form(body, options.content_type.decode())
    seed, nesting = options.seed, options.nesting
    is_dense = len(body) > 2**20 and skim.most_values(body) > MAX_PARSED_VALUES
    document = _skim_json(body, nesting) if is_dense else parse_json(body, nesting)
    model = document.get("model")
    if model is not None and not isinstance(model, str):
        raise Refusal(400, "invalid_type", "`model` must be a string.", param="model")
    if isinstance(route.dialect, Responses):
        check_references(_skimmed_references(document, body) if is_dense else document)
    if not route.computes:
        prompt = NO_PROMPT
    elif is_dense:
        prompt = read_unparsed(body, seed)
    else:
        prompt = read_prompt(document, seed, route.dialect.api)
    fields = {name: document[name] for name in NOTED_FIELDS.intersection(document)}
    conversation = read_conversation(document, route.dialect.api) if options.splits else None
    streamed = document.get("stream") is True
    has_choices = _has_choices(document)
    media = read_media(document, body, options.owner)
    get = document.get
    limit = get("max_completion_tokens") or get("max_tokens") or get("max_output_tokens")
    limit = limit if type(limit) is int and 0 < limit < 2**31 else 0
    scores = is_dense or get("prompt_logprobs") is not None or bool(get("echo"))
    return Summary(
        model or None, streamed, prompt, fields, conversation, has_choices, media, limit, 0, scores
    )


def _skimmed_references(fields: dict[str, Any], body: bytes) -> dict[str, Any]:
    """Inside a string these would have their quotes escaped, so a search for them is enough."""
    found = (b"{%b}" % one[0] for one in itertools.islice(_REFERENCE.finditer(body), 1))
    items = [item | {"content": [item]} for item in map(json.loads, found)]
    return fields | {"input": items}


def _has_choices(document: dict[str, Any]) -> bool:
    prompts = document.get("prompt")
    is_batch = type(prompts) is list and len(prompts) > 1 and type(prompts[0]) is not int
    return is_batch or document.get("n") not in (None, 1)


def parse_json(body: bytes, nesting: int) -> dict[str, Any]:
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        # vLLM reads with `json`, which also takes lone surrogates, NaN, a BOM and UTF-16.
        try:
            document = json.loads(body)
        except RecursionError:
            raise _too_deep(nesting) from None
        except ValueError as error:
            detail = error if isinstance(error, json.JSONDecodeError) else "it cannot be decoded"
            raise _not_json(detail) from None
    if not isinstance(document, dict):
        raise _no_object()
    if _deeper_than(document, nesting):
        raise _too_deep(nesting)
    return document


def _skim_json(body: bytes, nesting: int) -> dict[str, Any]:
    try:
        document = skim.read_fields(body := skim.as_utf8(body))
    except RecursionError:
        raise _too_deep(nesting) from None
    except msgspec.ValidationError:
        raise _no_object() from None
    except (msgspec.DecodeError, ValueError) as error:
        raise _not_json(error) from None
    if skim.depth_of(body) > nesting:
        raise _too_deep(nesting)
    check_no_media(body)
    return document


def _not_json(detail: object) -> Refusal:
    return Refusal(400, "invalid_json", f"The body is not valid JSON: {detail}.")


def _no_object() -> Refusal:
    return Refusal(400, "invalid_json", "The body must be a JSON object.")


def _deeper_than(document: object, limit: int) -> bool:
    # `get_referents` lists the children of a whole level in C, far faster than a loop could.
    level = [document]
    for _ in range(limit):
        level = gc.get_referents(*level)
        if not level:
            return False
    return any(isinstance(value, dict | list) for value in level)


def _too_deep(nesting: int) -> Refusal:
    return over_limit(400, "The JSON is nested too deeply", "nesting", nesting)


def _most_parts(body: bytes, content_type: str) -> int:
    is_multipart = content_type.lstrip().lower().startswith("multipart/")
    return body.count(b"\r\n--") if is_multipart else body.count(b"&") + body.count(b";")


def _summarize_form(body: bytes, content_type: str) -> Summary:
    if _most_parts(body, content_type) > MAX_FORM_PARTS:
        message = f"The body must be multipart/form-data, of at most {MAX_FORM_PARTS} parts."
        raise Refusal(400, "invalid_form", message)
    fields: list[Field] = []
    files: list[File] = []
    try:
        headers = {"Content-Type": content_type.encode(errors="replace")}
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        form = create_form_parser(headers, fields.append, files.append, config=in_memory)
        form.write(body)
        form.finalize()
    except ValueError:
        message = "The body must be multipart/form-data, with the fields `file` and `model`."
        raise Refusal(400, "invalid_form", message) from None
    texts = {}
    for field in fields:
        name, text = (part.decode(errors="replace") for part in _pair(field))
        if "urlencoded" in form.content_type:
            name, text = unquote_plus(name), unquote_plus(text)
        texts[name] = text
    noted = {}
    if "vllm_xargs" in texts:
        noted["vllm_xargs"] = texts["vllm_xargs"][:64]
        with contextlib.suppress(ValueError, RecursionError):
            noted["vllm_xargs"] = skim.read_field(texts["vllm_xargs"].encode())
    seconds = sum(_seconds_of(file) for file in files[-1:])
    return Summary(texts.get("model") or None, False, NO_PROMPT, noted, audio_seconds=seconds)


def _seconds_of(file: File) -> int:
    """By its header. vLLM tells the length only of a transcription that is not streamed."""
    from tinytag import TinyTag

    with contextlib.suppress(Exception):  # Whether the file is any good is the engine's to say.
        file.file_object.seek(0)
        sound = TinyTag.get(file_obj=cast(BinaryIO, file.file_object), tags=False)
        return min(math.ceil(sound.duration or 0), _MOST_AUDIO_SECONDS)
    return 0


def _pair(field: Field) -> tuple[bytes, bytes]:
    return field.field_name or b"", field.value or b""
