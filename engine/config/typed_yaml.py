"""Reads a YAML file into a msgspec type, and answers every mistake with its line."""

import contextlib
import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import yaml
from msgspec import inspect as types

from . import scalars, yaml_nodes
from .engine_args import is_json
from .errors import FileError
from .variables import REFERENCE, conceal, expand, masks, names_in, not_set
from .vllm_options import kind_of

T = TypeVar("T")
Where = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_NULL = f"{_TAG}null"
_OPTIONS = "engine_args"  # its keys are not ours, yet are spelt with - or _ at will
_NODES_OWN = "env"  # its variables are those of the node where an engine runs
_URL_PASSWORD = re.compile(r"(?<=://)\S*@")
_MAY_BE_SECRET = re.compile(r"@|^(sk|hf)[-_]|(?=[A-Za-z]*\d)[A-Za-z\d]{16}")
_OUR_WORD = re.compile("[A-Za-z_]{1,20}")
_STAND_INS: dict[type, int] = {types.IntType: 1, types.FloatType: 1}  # For a required key.
_KINDS: dict[type, str] = {
    types.IntType: "a whole number",
    types.FloatType: "a number",
    types.StrType: "some text",
    types.DateType: "a day, as YYYY-MM-DD",
    types.BoolType: "true or false",
}


class Document(Generic[T]):
    """Raises the first mistake. With `is_lenient` it gathers them, and takes unset variables."""

    def __init__(
        self, path: Path, kind: type[T], environment: Mapping[str, str], is_lenient: bool = False
    ) -> None:
        self.variables: dict[str, str] = {}  # those that the file has taken
        self.mistakes: dict[Where, FileError] = {}  # What has one is left out of `value`.
        self.unset: dict[Where, str] = {}  # The text of each value that has an unset variable.
        self._path, self._environment, self._is_lenient = path, environment, is_lenient
        self._lines: dict[Where, int] = {}
        self._text = yaml_nodes.read_text(path)
        try:
            if (root := yaml_nodes.compose(self._text)) is None:
                raise self.error((), "the file is empty.")
            self.value: T = self._typed(root, kind, ())
        except yaml.YAMLError as error:
            raise yaml_nodes.syntax_error(path, self._text, error) from None
        except RecursionError:
            raise FileError(f"{path}: an alias refers to itself.") from None

    def error(self, where: Where, message: str) -> FileError:
        key = "".join(map(_shown, where, [where[:1] == ("tenants",)] * len(where)))
        text = f"{key[1:] + ': ' if key else ''}{conceal(message, masks(self.variables))}"
        return FileError(f"{self._path}:{self.line(where)}: {_URL_PASSWORD.sub('', text)}")

    def has(self, where: Where) -> bool:
        """Whether the file has this key, even with no value."""
        return where in self._lines

    def line(self, where: Where) -> int:
        while where and where not in self._lines:
            where = where[:-1]
        return self._lines.get(where, 1)

    def _typed(self, node: yaml.Node, annotation: Any, where: Where) -> Any:
        kind = _kind_of(annotation)
        try:
            return msgspec.convert(self._plain(node, kind, where), annotation, strict=False)
        except msgspec.ValidationError:
            is_cramped = re.match(r"[\s-]*[\w-]+:[^\s/]", self._as_typed(node))
            hint = ", with a space after each colon" if is_cramped else ""
            raise self.error(where, f"write {_describe(kind)}{hint}.") from None

    def _as_typed(self, node: yaml.Node) -> str:
        return self._text[node.start_mark.index : node.end_mark.index]

    def _plain(self, node: yaml.Node, kind: types.Type, where: Where) -> Any:
        self._lines.setdefault(where, node.start_mark.line + 1)
        options = kind.types if isinstance(kind, types.UnionType) else (kind,)
        if not node.tag.startswith(_TAG):
            problem = "YAML takes a word after `!` for a tag. Put text in quotes"
            raise self.error(where, f"{problem}, and write a variable as ${{NAME}}.")
        if isinstance(node, yaml.SequenceNode):
            if node.flow_style and re.search(r"[\[,\s]\d{1,3},0\d\d[,\s\]]", self._as_typed(node)):
                raise self.error(where, scalars.SEPARATORS)
            lists = (one.item_type for one in options if isinstance(one, types.CollectionType))
            item = next(lists, types.AnyType())
            return [self._plain(child, item, (*where, i)) for i, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            if struct := next((k for k in options if isinstance(k, types.StructType)), None):
                return self._struct(node, struct, where)
            mapping = next((k for k in options if isinstance(k, types.DictType)), None)
            value_kind = mapping.value_type if mapping else types.AnyType()
            pairs = self._pairs(node, where, respell=where[-1:] == (_OPTIONS,))
            return {key: self._plain(child, value_kind, (*where, key)) for key, child in pairs}
        assert isinstance(node, yaml.ScalarNode)
        try:
            return self._scalar(node, options, where)
        except scalars.Unclear as unclear:
            raise self.error(where, str(unclear)) from None

    def _scalar(self, node: yaml.ScalarNode, kinds: tuple[types.Type, ...], where: Where) -> Any:
        as_typed = self._as_typed(node)
        is_tagged = as_typed.startswith("!")
        is_bare = not node.style and not is_tagged
        if is_bare:
            scalars.check_typing(as_typed)
        template = _whole_characters(node.value)
        if where[-2:-1] == (_NODES_OWN,) and _OPTIONS not in where:
            if node.tag == _NULL:
                raise scalars.Unclear('write its value, or "" for an empty one.')
            return template
        if node.tag == _NULL:
            return None
        text = self._expand(template, where)
        in_options = where[where.index(_OPTIONS) + 1 :] if _OPTIONS in where else ()
        if in_options and isinstance(in_options[0], str):
            if is_tagged and node.tag.endswith((":bool", ":int", ":float")):
                return _construct(node)
            value = _option_value(text, in_options, template, is_bare)
            return template if isinstance(value, str | None) else value  # see `ModelSpec.flags`
        if any(
            isinstance(kind, types.StrType | types.LiteralType | types.DateType) for kind in kinds
        ):
            if is_bare and re.fullmatch(r"\S+,", template):
                raise scalars.Unclear("the comma would become part of the text. Delete it.")
            words = (
                w for kind in kinds if isinstance(kind, types.LiteralType) for w in kind.values
            )
            if text.lower() in words:
                return text.lower()
            return text  # `3.10` and `on` stay what they are
        is_whole = any(isinstance(kind, types.IntType) for kind in kinds)
        return scalars.read_setting(text, str(where[-1]) if where else "", is_whole=is_whole)

    def _expand(self, template: str, where: Where) -> str:
        stand_ins = {}
        for name in names_in(template):
            if name in self._environment:
                self.variables[name] = _whole_characters(self._environment[name])
            elif self._is_lenient:  # This one does for a number, a name, a port and a password.
                stand_ins[name], self.unset[where] = "1", template
            else:
                raise scalars.Unclear(not_set(name, "in warmgate's environment"))
        return str(expand(template, self.variables | stand_ins))

    @contextlib.contextmanager
    def _gathering(self, where: Where) -> Iterator[None]:
        try:
            yield
        except FileError as mistake:
            if not self._is_lenient:
                raise
            self.mistakes[where] = mistake

    def _struct(self, node: yaml.MappingNode, kind: types.StructType, where: Where) -> Any:
        fields = _fields_of(kind.cls)
        plain = {}
        for key, child in self._pairs(node, where, respell=True):
            if not where and key.lower().startswith("x_"):  # It only holds anchors, as in Compose.
                continue
            with self._gathering((*where, key)):
                if key not in fields:
                    hint = "" if where else " A key that only holds anchors must begin with `x-`."
                    raise self.error((*where, key), _unknown_key(key, list(fields), child) + hint)
                if child.tag != _NULL:
                    plain[key] = self._typed(child, fields[key].type, (*where, key))
        for name, field in fields.items():
            if field.required and name not in plain:
                with self._gathering(where):
                    if (*where, name) not in self.mistakes:
                        raise self.error(where, f"`{name}` is missing.")
                plain[name] = _STAND_INS.get(type(_kind_of(field.type)), "")
        return kind.cls(**plain)

    def _pairs(
        self, node: yaml.MappingNode, where: Where, respell: bool
    ) -> list[tuple[str, yaml.Node]]:
        pairs: dict[str, yaml.Node] = {}
        own_lines: dict[str, int] = {}
        for key_node, child, is_own in yaml_nodes.pairs_of(node):
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(where, "a key must be a plain word. Is a template left unfilled?")
            key = _respell(key_node.value) if respell else key_node.value
            pairs[key], self._lines[(*where, key)] = child, key_node.start_mark.line + 1
            if key in own_lines:
                repeated = f"this key is repeated from line {own_lines[key]}. Keep one."
                raise self.error((*where, key), repeated)
            if is_own:
                own_lines[key] = key_node.start_mark.line + 1
            try:
                self._check_pair(key_node, child, is_option=where[-1:] == (_OPTIONS,))
            except scalars.Unclear as unclear:
                # A word with no value may be the rest of a secret that has a comma in it.
                is_stray = child.tag == _NULL and where[-1:] != (_OPTIONS,) and ":" not in key
                self._lines[(*where, "…")] = key_node.start_mark.line + 1
                raise self.error((*where, "…" if is_stray else key), str(unclear)) from None
        return list(pairs.items())

    def _check_pair(self, key: yaml.ScalarNode, value: yaml.Node, is_option: bool) -> None:
        scalars.check_typing(self._as_typed(key))
        if is_option and not key.value.isascii():
            raise scalars.Unclear("this has a long dash or another odd character. Type it again.")
        if value.tag != _NULL or value.value:
            return
        if not self._text[key.end_mark.index :].lstrip().startswith(":"):
            if key.value[:1].isdecimal():  # as in {a: 32,768}
                raise scalars.Unclear(scalars.SEPARATORS)
            raise scalars.Unclear(
                "this has no value. Write `key: value`, with a space after the colon, and put "
                "text that has commas in quotes."
            )
        name = _respell(key.value)
        if is_option and (re.search("^-|[ =:]", key.value) or scalars.is_switch(name)):
            raise scalars.Unclear(
                "this has no value, so vLLM would not get it. Write `true` or the value after "
                "the colon, or `null` to leave it out."
            )


_kind_of = functools.cache(types.type_info)


@functools.cache
def _fields_of(struct: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {f.name: f for f in msgspec.structs.fields(struct) if not f.name.startswith("_")}


def _shown(step: str | int, is_of_tenant: bool) -> str:
    """A slip, such as a missing space or a stray comma, makes a secret part of a key."""
    if isinstance(step, int):
        return f"[{step}]"
    word = re.split("[:= ]", step)[0]
    is_doubtful = _MAY_BE_SECRET.search(word) or (is_of_tenant and not _OUR_WORD.fullmatch(word))
    return ".…" if is_doubtful else f".{word}{'…' * (word != step)}"


def _option_value(text: str, path: Where, template: str, is_bare: bool) -> Any:
    """`path` starts at the option's name."""
    option, key = str(path[0]), next(step for step in reversed(path) if isinstance(step, str))
    if len(path) == 1:
        is_variable = bool(REFERENCE.fullmatch(template))
        if text.lower() in ("true", "false") and (is_variable or scalars.is_switch(option)):
            return text.lower() == "true"
    if not is_bare or (kind_of(key) == "text" and path == (key,) and text in ("on", "off")):
        return text
    if len(path) == 1 or (len(path) == 2 and isinstance(path[1], int) and not is_json(option)):
        return scalars.read_flag_value(text, option, is_item=len(path) == 2)
    return scalars.read_json_value(text, key)


def _construct(node: yaml.ScalarNode) -> Any:
    try:
        return yaml.SafeLoader("").construct_object(node)
    except (KeyError, ValueError, IndexError):
        raise scalars.Unclear("this cannot be read. Put it in quotes, with no tag.") from None


def _whole_characters(text: str) -> str:
    """JSON writes an emoji as two escapes, which YAML does not join."""
    try:
        if "\0" not in text:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        pass
    raise scalars.Unclear("this holds a NUL, or bytes that are not UTF-8. Write it as text.")


def _describe(kind: types.Type) -> str:
    match kind:
        case types.UnionType():
            return " or ".join(_describe(one) for one in kind.types if one != types.NoneType())
        case types.LiteralType():
            *others, last = (f"`{value}`" for value in kind.values)
            return f"{', '.join(others)} or {last}" if others else last
        case types.VarTupleType():
            return f"a list, with each item {_describe(kind.item_type)}"
        case types.DictType(value_type=types.StrType()):
            return "a mapping of names to text"
        case types.DictType(value_type=types.FloatType()):
            return "a mapping of names to plain numbers"
    bounds = (("gt", "above"), ("ge", "from"), ("le", "up to"))
    said = (f" {w} {n}" for name, w in bounds if (n := getattr(kind, name, None)) is not None)
    return _KINDS.get(type(kind), "a mapping of keys to values") + "".join(said)


def _respell(key: str) -> str:
    head, dot, nested = key.lstrip("-").partition(".")
    return head.replace("-", "_") + dot + nested


def _unknown_key(key: str, valid: list[str], value: yaml.Node) -> str:
    near = difflib.get_close_matches(key.lower(), valid, 1, cutoff=0.6)
    hint = f"Did you mean `{near[0]}`? " if near else ""
    if "engine_args" in valid and isinstance(value, yaml.ScalarNode):
        hint += "vLLM's own options go under `engine_args`. "
    return f"unknown key. {hint}The keys here are: {', '.join(valid)}."
