"""What `plan` says of an edit, on one full node."""

import pytest

from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.changes import changes
from warmgate.engine.decisions.models.facts import ModelFacts
from warmgate.engine.decisions.placing.cluster import Node, NodeState
from warmgate.engine.decisions.placing.demand import demand_of
from warmgate.engine.decisions.placing.placement import place

ROLLS, STAYS = ("roll", True), ("none", False)


def wanted(nodes, **cpus):
    specs = [ModelSpec("source", name, cpus=count) for name, count in cpus.items()]
    return [(spec, demand_of(spec, ModelFacts(), nodes)) for spec in specs]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"a": 2, "b": 3}, {"a": STAYS, "b": STAYS}),
        ({"a": 5}, {"a": ROLLS, "b": ("stop", False)}),
        ({"a": 3, "b": 2}, {"a": ROLLS, "b": ROLLS}),
        ({"a": 3, "b": 3}, {"a": STAYS, "b": STAYS}),
    ],
    ids=["nothing", "into a removed model's room", "swapped sizes", "too large"],
)
def test_one_models_change_makes_room_for_anothers(edit, expected):
    nodes = [NodeState.empty(Node("node", cpus=5))]
    before = wanted(nodes, a=2, b=3)
    placement = place([demand for _, demand in before], nodes)
    running = [(before[index][0], parts) for index, parts in placement.placed.items()]
    found = changes(wanted(nodes, **edit), running, placement.after)
    assert {change.model: (change.action, change.clients_wait) for change in found} == expected
