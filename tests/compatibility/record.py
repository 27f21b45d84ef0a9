"""Writes down what a release offers, as one fact on each line.

python -m tests.compatibility.record VERSION [CHECKOUT]     # one that has run scripts/setup
"""

import asyncio
import contextlib
import inspect
import sys
import tempfile
from pathlib import Path

from tests.compatibility import errors, offline, serving, teams
from tests.compatibility.subject import RELEASES, Subject
from tests.support.processes import Launcher

TOPICS = {
    topic.__name__: topic
    for topic in (
        offline.flags,
        offline.exit_statuses,
        offline.files,
        offline.helm_values,
        offline.helm_examples,
        offline.python_names,
        serving.cluster,
        serving.proxy,
        errors.errors,
        teams.teams,
    )
}


def observe(topic, subject):
    facts = TOPICS[topic](subject)
    return set(asyncio.run(facts) if inspect.iscoroutine(facts) else facts)


def record(version, checkout="."):
    checkout, release = Path(checkout).resolve(), RELEASES / version
    for topic in TOPICS:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Launcher(Path(folder))) as launch,
        ):
            facts = observe(topic, Subject(checkout, checkout / ".venv/bin", release, launch))
        (release / f"{topic}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    record(*sys.argv[1:])
