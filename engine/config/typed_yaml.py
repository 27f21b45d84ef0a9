"""Reads a YAML file into a msgspec type, and answers every mistake with its line."""

import codecs
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import yaml
from msgspec import inspect as types

T = TypeVar("T")
Where = tuple[str | int, ...]

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
# Mappings whose keys are not ours, yet are spelt with - or _ at will.
_OPTION_MAPS = ("engine_args",)
_KINDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a mapping",
    "`null`": "nothing",
}


class FileError(ValueError):
    pass


class _Loader(yaml.SafeLoader):
    pass


# A revision like 2024-08-26 is text, and `1e-3` is a number, as in YAML 1.2.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]\d+$"), list("-+0123456789")
)


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    return data.decode("utf-8-sig")


class Document(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        self._lines: dict[Where, int] = {}
        try:
            self._loader = _Loader(self._read())
            root = self._loader.get_single_node()
            if root is None:
                raise self.error((), "the file is empty.")
            plain = self._plain(root, types.type_info(kind), ())
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.YAMLError as error:
            raise FileError(f"{path}: this is not YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise FileError(f"{path}: an alias refers to itself.") from None
        try:
            self.value = msgspec.convert(plain, kind, strict=False)
        except msgspec.ValidationError as error:
            raise self._value_error(str(error)) from None

    def error(self, where: Where, message: str) -> FileError:
        key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where)
        return FileError(
            f"{self._path}:{self.line(where)}: {key[1:] + ': ' if key else ''}{message}"
        )

    def line(self, where: Where) -> int:
        while where and where not in self._lines:
            where = where[:-1]
        return self._lines.get(where, 1)

    def _read(self) -> str:
        try:
            data = self._path.read_bytes()
            # Text copied from a web page is indented with no-break spaces.
            return decode_text(data).replace("\xa0", " ")
        except OSError as error:
            raise FileError(f"{self._path}: cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise FileError(f"{self._path}:{line}: this is not UTF-8. Save it as UTF-8.") from None

    def _plain(self, node: yaml.Node, kind: types.Type, where: Where) -> Any:
        self._lines.setdefault(where, node.start_mark.line + 1)
        options = kind.types if isinstance(kind, types.UnionType) else (kind,)
        if isinstance(node, yaml.SequenceNode):
            item = getattr(kind, "item_type", types.AnyType())
            return [self._plain(child, item, (*where, i)) for i, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            struct = next((k for k in options if isinstance(k, types.StructType)), None)
            if struct:
                return self._struct(node, struct, where)
            value_kind = getattr(kind, "value_type", types.AnyType())
            pairs = self._pairs(node, where, respell=bool(where) and where[-1] in _OPTION_MAPS)
            return {key: self._plain(child, value_kind, (*where, key)) for key, child in pairs}
        if node.tag != _NULL and any(isinstance(k, types.StrType) for k in options):
            return node.value  # as it was typed: `3.10` and `on` stay what they are
        if isinstance(kind, types.LiteralType) and node.value not in kind.values:
            raise self.error(where, f"write {' or '.join(f'`{one}`' for one in kind.values)}.")
        is_option = len(where) > 1 and where[-2] in _OPTION_MAPS
        if is_option and re.fullmatch(r"[\d.:e]+", node.value):
            return (
                node.value
            )  # it becomes a flag's text, and a revision like 1.10 or 0123 must last
        try:
            value = self._loader.construct_object(node)
        except (KeyError, ValueError):
            raise self.error(where, "this cannot be read. Put it in quotes, with no tag.") from None
        return node.value if isinstance(value, bytes) else value

    def _struct(self, node: yaml.MappingNode, kind: types.StructType, where: Where) -> Any:
        fields = {field.name: field for field in kind.fields if not field.name.startswith("_")}
        plain = {}
        for key, child in self._pairs(node, where, respell=True):
            if key not in fields:
                raise self.error((*where, key), _unknown_key(key, list(fields), child))
            if child.tag != _NULL:
                plain[key] = self._plain(child, fields[key].type, (*where, key))
        for name, field in fields.items():
            if field.required and name not in plain:
                raise self.error(where, f"`{name}` is missing.")
        return plain

    def _pairs(
        self, node: yaml.MappingNode, where: Where, respell: bool
    ) -> list[tuple[str, yaml.Node]]:
        pairs: dict[str, yaml.Node] = {}
        for key_node, child in node.value:
            if key_node.tag == _MERGE:
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(where, "a key must be a plain word. Is a template left unfilled?")
            key = _respell(key_node.value) if respell else key_node.value
            first = self._lines.get((*where, key))
            self._lines[(*where, key)] = key_node.start_mark.line + 1
            if key in pairs:
                raise self.error(
                    (*where, key), f"this key is repeated from line {first}. Keep one."
                )
            pairs[key] = child
        for merged in _merged(node):
            lines = dict(self._lines)
            pairs = dict(self._pairs(merged, where, respell)) | pairs
            self._lines |= lines
        return list(pairs.items())

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> FileError:
        mark = error.problem_mark or error.context_mark
        problem = error.problem or "it cannot be parsed"
        if "\\t" in problem:
            problem = "it holds a tab. Indent with spaces"
        elif "another document" in problem:
            problem = "a second document starts here. Delete this `---`"
        elif error.context and error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        return FileError(f"{self._path}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}.")

    def _value_error(self, text: str) -> FileError:
        message, _, path = text.partition(" - at `$")
        steps = re.findall(r"\.(\w+)|\[(\d+)\]", path)
        where = tuple(name or int(index) for name, index in steps)
        message = re.sub(r" \| null", "", message)
        message = re.sub(r"`(\w+) \| (\w+)`", r"`\1` or `\2`", message)
        for kind, words in _KINDS.items():
            message = message.replace(kind, words)
        message = message.replace("text of length >= 1", "some text")
        return self.error(where, f"{message[0].lower()}{message[1:]}.")


def _merged(node: yaml.MappingNode) -> Iterator[yaml.MappingNode]:
    for key, child in node.value:
        if key.tag == _MERGE:
            for source in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                if not isinstance(source, yaml.MappingNode):
                    raise yaml.MarkedYAMLError(None, None, "<< needs a mapping", source.start_mark)
                yield source


def _respell(key: str) -> str:
    head, dot, nested = key.lstrip("-").partition(".")
    return head.replace("-", "_") + dot + nested


def _unknown_key(key: str, valid: list[str], value: yaml.Node) -> str:
    near = difflib.get_close_matches(key.lower(), valid, 1, cutoff=0.6)
    hint = f"Did you mean `{near[0]}`? " if near else ""
    if "engine_args" in valid and isinstance(value, yaml.ScalarNode):
        hint += "vLLM's own options go under `engine_args`. "
    return f"unknown key. {hint}The keys here are: {', '.join(valid)}."
