"""An adapter's files: where they are, whether they fit the model, and a copy that cannot change."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/([\w.-]+)")
_SAY_NOTHING = {"base", "chat", "instruct", "model"}  # of which model it is
# The matrices that have the model's width, and on which axis.
_WIDE = re.compile(r"(?:(?:q|k|v|qkv|gate|up)_proj\.lora_A|(?:o|down)_proj\.lora_(B))\.weight$")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_NOT_THE_TEXT_MODEL = re.compile(r"vis|audio|tower|encoder|connector|projector|expert|mtp")
_MOST_HEADER_BYTES = 100_000_000  # as the format says


class Unfit(Exception):
    """The message goes on from "The adapter cannot be loaded: "."""


@dataclass(frozen=True)
class Base:
    """What adapters must fit. Zero stands for unknown."""

    source: str = ""
    max_rank: int = 16
    width: int = 0
    layers: int = 0
    needs_files: bool = True  # a simulated engine does without


@dataclass(frozen=True)
class Files:
    folder: Path
    stamp: str  # changes whenever they do
    age: float  # of the last change, in seconds


def subfolders(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = (Path(entry.path) for entry in entries if entry.name.isprintable())
        return sorted(path.name for path in paths if is_subfolder(path, folder))
    return []


def is_subfolder(path: Path, folder: str) -> bool:
    """A link counts only if it stays inside."""
    is_inside = Path(os.path.realpath(folder)) in Path(os.path.realpath(path)).parents
    return is_inside and not path.name.startswith(".") and os.path.isdir(path)


def download(source: str) -> Path:
    """vLLM would do this between two steps of the engine, and hold up all its requests."""
    import huggingface_hub

    name, _, revision = source.partition("@")
    try:
        wanted = [CONFIG, *WEIGHTS]
        found = huggingface_hub.snapshot_download(
            name, revision=revision or None, allow_patterns=wanted
        )
    except Exception as error:  # each version of the library has its own
        why = f"{source} is no folder, and the model hub does not give it"
        raise Unfit(f"{why} ({type(error).__name__}). For a private one, set HF_TOKEN.") from None
    return Path(found)


def look_at(folder: Path) -> Files:
    facts: list[object] = [str(folder)]
    changes = []
    for path in (folder / name for name in (CONFIG, *WEIGHTS)):
        with contextlib.suppress(OSError):
            stat = path.stat()
            facts.append((path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            changes.append(stat.st_ctime)
    facts.append(is_there := os.path.isdir(folder))
    with contextlib.suppress(OSError):  # what has been deleted shows in the folder that held it
        changes.append((folder if is_there else folder.parent).stat().st_ctime)
    stamp = hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:24]
    # A file server's clock may be ahead of ours.
    return Files(folder, stamp, abs(time.time() - max(changes, default=0)))


def copy(folder: Path, to: Path) -> None:
    """vLLM reads an adapter again whenever it has been out of memory, and dies if it cannot."""
    if to.exists():
        return
    to.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
        (unfinished := Path(scratch, "copy")).mkdir()
        for name in filter(None, (CONFIG, _weights(folder))):
            if (folder / name).is_file():
                shutil.copyfile(folder / name, unfinished / name)
        unfinished.rename(to)


def digest(folder: Path) -> str:
    content = hashlib.sha256()
    for path in (folder / name for name in (CONFIG, _weights(folder)) if name):
        if path.is_file():
            with path.open("rb") as file:
                while piece := file.read(2**20):
                    content.update(piece)
    return content.hexdigest()[:24]


def check(folder: Path, base: Base) -> None:
    """Raises Unfit. vLLM takes the weights of a narrower model without a word."""
    if not os.path.isdir(folder):
        raise Unfit(f"the engine's node has no folder {folder}.")
    if not (base.needs_files or (folder / CONFIG).exists()):
        return
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        rank = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
        is_too_high = rank > base.max_rank
    except OSError as error:
        raise Unfit(f"{folder / CONFIG} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, AttributeError):
        raise Unfit(f"{folder / CONFIG} is not the JSON that PEFT saves.") from None
    if is_too_high:
        how = "Raise `max_lora_rank` in `engine_args`"
        raise Unfit(f"its rank is {rank}, and the engine takes at most {base.max_rank}. {how}.")
    if not base.needs_files:
        return
    if _are_unrelated(made_for := str(config.get("base_model_name_or_path")), base.source):
        how = f"If it fits all the same, delete base_model_name_or_path from its {CONFIG}"
        raise Unfit(f"it is for the base model {made_for}, and this is {base.source}. {how}.")
    if not (weights := _weights(folder)):
        raise Unfit(f"{folder} has no {WEIGHTS[0]}.")
    if weights == WEIGHTS[0]:
        _check_shapes(_shapes(folder / weights), base)


def _weights(folder: Path) -> str | None:
    return next((name for name in WEIGHTS if (folder / name).is_file()), None)


def _are_unrelated(one: str, other: str) -> bool:
    """Copies and quantized forms of a model have other names, but mostly keep its family's."""
    found = [_HUB_NAME.fullmatch(name) for name in (one, other)]
    words = [set(re.findall("[a-z]{3,}", f[1].lower())) - _SAY_NOTHING for f in found if f]
    if len(words) < 2 or not all(words):
        return False
    return not any(a in b or b in a for a in words[0] for b in words[1])


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header: dict[str, Any] = json.loads(file.read(length * (length < _MOST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        size = 8 + length + max(tensor["data_offsets"][1] for tensor in header.values())
        if size == path.stat().st_size:
            return {name: list(tensor["shape"]) for name, tensor in header.items()}
    except OSError as error:
        raise Unfit(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, AttributeError):
        pass
    raise Unfit(f"{path} is cut short, or is no safetensors file. Copy it again.")


def _check_shapes(shapes: dict[str, list[int]], base: Base) -> None:
    other = "it is for another base model"
    for name, shape in shapes.items():
        if _NOT_THE_TEXT_MODEL.search(name) or len(shape) != 2:
            continue
        wide, layer = _WIDE.search(name), _LAYER.search(name)
        if wide and base.width and (width := shape[0 if wide[1] else 1]) != base.width:
            raise Unfit(f"{other}, of width {width}. That of {base.source} is {base.width}.")
        if layer and 0 < base.layers <= int(layer[1]):
            raise Unfit(f"{other}, which has more than the {base.layers} layers of {base.source}.")
