"""All that a release offered is still there, and all that it stored or sent can still be read."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.compatibility.record import observe
from tests.compatibility.subject import RELEASES, Subject, leaves
from tests.support.processes import BIN
from warmgate.engine.control.notes import Notes
from warmgate.engine.control.run import RunRecord
from warmgate.routing.protocol.peer_messages import decode_batch, encode_batch
from warmgate.routing.protocol.table import GatewayReport, Table

CHECKOUT = Path(__file__).parents[2]
MESSAGES = {
    "notes.v1": Notes,
    "run.v1": RunRecord,
    "control.v1.table": Table,
    "control.v1.report": GatewayReport,
}
each_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda p: p.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "facts", sorted(RELEASES.glob("*/*.txt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_what_it_offered_is_still_there(facts, launch):
    promised = set(facts.read_text().splitlines())
    found = observe(facts.stem, Subject(CHECKOUT, BIN, facts.parent, launch))
    gone, new = ("\n  ".join(sorted(facts)) for facts in (promised - found, found - promised))
    assert promised and not gone, f"No longer true:\n  {gone}\nNew since then:\n  {new}"


@each_release
@pytest.mark.parametrize("name", MESSAGES)
def test_its_json_messages_are_read_whole(release, name):
    sample = (release / f"messages/{name}.json").read_bytes()
    again = msgspec.json.encode(msgspec.json.decode(sample, type=MESSAGES[name]))
    assert dict(leaves(json.loads(sample))).items() <= dict(leaves(json.loads(again))).items()


@each_release
def test_its_peer_messages_are_read_whole(release):
    def begins_with(new, old):
        """A message may have gained fields at its end."""
        if isinstance(old, list):
            return len(new) >= len(old) and all(map(begins_with, new, old))
        return new == old

    for line in (release / "messages/peer.v1.hex").read_text().splitlines():
        sample = bytes.fromhex(line)
        again = encode_batch(decode_batch(sample))
        assert begins_with(msgspec.msgpack.decode(again), msgspec.msgpack.decode(sample))
