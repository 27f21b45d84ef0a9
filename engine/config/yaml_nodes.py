"""From a file's bytes to YAML's nodes, which know their lines."""

import copy
import functools
import json
import re
from pathlib import Path

import yaml

from .errors import FileError
from .variables import REFERENCE

_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._braces = {at for f in REFERENCE.finditer(text) for at in (f.start(2) - 1, f.end(2))}

    def peek(self, index: int = 0) -> str:
        """The scanner sees the layout through this, and takes values from the text itself."""
        if self.pointer + index in self._braces:
            return "_"  # so that ${NAME} needs no quotes inside { } or [ ]
        # Text from a web page is laid out with no-break spaces.
        return str(super().peek(index)).replace("\xa0", " ")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: this is not UTF-8. Save it as UTF-8.") from None


@functools.lru_cache(1)  # A reload looks at the same text three times.
def compose(text: str) -> yaml.Node | None:
    return _Loader(text).get_single_node()


def pairs_of(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node, bool]]:
    """Each key, its value, and whether it is the mapping's own. What `<<` brings comes first."""
    own = sum(key.tag != _MERGE for key, _ in node.value)
    if own < len(node.value):
        _Loader("").flatten_mapping(node := copy.deepcopy(node))
    numbered = enumerate(node.value, own - len(node.value))
    return [(key, value, at >= 0) for at, (key, value) in numbered]


def syntax_error(path: Path, text: str, error: yaml.YAMLError) -> FileError:
    if not isinstance(error, yaml.MarkedYAMLError):
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return FileError(f"{path}:{line}: this is not YAML: {str(error).splitlines()[0]}")
    mark = error.problem_mark or error.context_mark
    line, problem = mark.line if mark else 0, error.problem or "it cannot be parsed"
    if "\\t" in problem:
        problem = "it holds a tab. Indent with spaces"
    elif "'`'" in problem:
        problem = "it holds a backtick. Delete Markdown's ``` lines, or put the text in quotes"
    elif "undefined alias" in problem or "undefined tag" in problem:  # It quotes the word.
        problem = "a word after `*` or `!` names nothing. Put text in quotes"
    elif "another document" in problem:
        problem = "a second document starts here. Delete this `---`"
    elif error.context and error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    if "expected ':'" in problem or "mapping values" in problem:
        # The scanner takes `key:value` for text, and stumbles only at the next key.
        before = [n for n, one in enumerate(text.splitlines()[:line]) if one.strip()][-1:]
        if before and re.match(r"[\s-]*[\w-]+:\S", text.splitlines()[before[0]]):
            line, problem = before[0], "write a space after the colon"
    return FileError(f"{path}:{line + 1}: not valid YAML: {problem}.")
