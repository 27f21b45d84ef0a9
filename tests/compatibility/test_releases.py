"""All that a release's manual showed is still there, and all that it stored can still be read."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.compatibility.record import observe
from tests.compatibility.subject import RELEASES, Subject, leaves
from tests.support.processes import BIN
from warmgate.engine.control.notes import Notes

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "facts", sorted(RELEASES.glob("*/*.txt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_what_it_offered_is_still_there(facts, launch):
    promised = set(facts.read_text().splitlines())
    found = observe(facts.stem, Subject(CHECKOUT, BIN, facts.parent, launch))
    gone, new = ("\n  ".join(sorted(facts)) for facts in (promised - found, found - promised))
    assert promised and not gone, f"No longer true:\n  {gone}\nNew since then:\n  {new}"


@pytest.mark.parametrize("sample", sorted(RELEASES.glob("*/notes.v1*.json")), ids=lambda p: p.name)
def test_the_controllers_notes_are_read_whole(sample):
    again = msgspec.json.encode(msgspec.json.decode(sample.read_bytes(), type=Notes))
    stored = leaves(json.loads(sample.read_bytes()))
    assert dict(stored).items() <= dict(leaves(json.loads(again))).items()
