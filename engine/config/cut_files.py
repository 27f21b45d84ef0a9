"""Tells a file that was cut off inside its last tenant, where less text would give more rights."""

from collections.abc import Sequence

import yaml

from ...routing.protocol.tenants import Tenant
from . import yaml_nodes

_Lines = list[tuple[str, ...]]  # a tenant's keys, in the order in which they are written
_CONFIRM = "If that is meant, end the file with a line of three dots (...), or send SIGHUP."


class CutFiles:
    def __init__(self) -> None:
        self._text = ""
        # Both outlast a file that has lost them, since the write may yet go on.
        self._lines_seen: set[str] = set()
        self._known: dict[str, _Lines] = {}

    def remember(self, text: str, tenants: Sequence[Tenant]) -> None:
        """Of a file that has come into force."""
        self._text = text
        if tenants:
            self._lines_seen.update(text.splitlines())
            nodes = _tenants_in(text)[0]
            self._known |= {t.name: _lines(n) for t, n in zip(tenants, nodes, strict=False)}

    def problem(self, text: str, tenants: Sequence[Tenant]) -> str:
        if not (tenants and self._known) or text.rstrip().endswith("\n..."):
            return ""
        nodes, is_at_the_end = _tenants_in(text)
        if not is_at_the_end:
            return ""
        last = text.rpartition("\n")[2]
        longer = (line for line in self._lines_seen if len(line) > len(last))
        is_new = last.strip() and not self._text.endswith(f"\n{last}")
        if is_new and not nodes[-1].flow_style and any(one.startswith(last) for one in longer):
            return "It seems to end in the middle of a line. If it is whole, add a line break."
        if nodes[-1].flow_style or not (earlier := self._known.get(tenants[-1].name)):
            return ""
        now = _lines(nodes[-1])
        reached = max((at for at, line in enumerate(earlier) if line in now), default=-1)
        for line in earlier[reached + 1 :]:
            if line[0] == "expires" and ("hash", line[1]) in now:
                return f"It ends where `expires` of its last key stood, as if cut off. {_CONFIRM}"
            if line[0] in ("models", "limits", "low") and line[:1] not in now:
                what = "priority" if line == ("low",) else ".".join(line)
                return f"It ends where `{what}` of its last tenant stood, as if cut off. {_CONFIRM}"
        return ""


def _tenants_in(text: str) -> tuple[list[yaml.MappingNode], bool]:
    """With whether the text could have gone on inside the last of them."""
    root = yaml_nodes.compose(text)
    assert isinstance(root, yaml.MappingNode)
    [node] = [value for key, value, _ in yaml_nodes.pairs_of(root) if key.value == "tenants"][-1:]
    assert isinstance(node, yaml.SequenceNode)
    return node.value, root.value[-1][0].value == "tenants" and not node.flow_style


def _lines(tenant: yaml.MappingNode) -> _Lines:
    lines: _Lines = []
    for key, value in tenant.value:
        if isinstance(value, yaml.MappingNode) and not value.flow_style:
            inner = (one.value.replace("-", "_") for one, its in value.value if its.value != "")
            lines += [(key.value, name) for name in inner]
        elif key.value == "keys" and isinstance(value, yaml.SequenceNode):
            lines.append(("keys",))
            for item in value.value:
                own = (
                    {k.value: v.value for k, v in item.value}
                    if isinstance(item, yaml.MappingNode)
                    else {}
                )
                lines += [
                    (name, str(own.get("hash"))) for name in ("hash", "expires") if own.get(name)
                ]
        elif key.value == "priority" and str(value.value).lower() == "low":
            lines.append(("low",))
        elif value.value != "":
            lines.append((key.value,))
    return lines
