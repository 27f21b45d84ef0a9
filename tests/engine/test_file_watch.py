import asyncio

import pytest

from tests.support.waiting import until
from warmgate.engine.config import file_watch
from warmgate.engine.config.config_file import load_config

ONE = "models:\n  - {source: a}\n"
TWO = ONE + "  - source: b\n    replicas: 2\n"


@pytest.fixture
async def watched(tmp_path, monkeypatch):
    """Laid out as the kubelet does a ConfigMap."""
    monkeypatch.setattr(file_watch, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(file_watch, "SETTLE_SECONDS", 0.03)
    monkeypatch.setattr(file_watch, "STILL_SECONDS", 600)
    versions = iter(range(100))

    def publish(text):
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        (folder / "warmgate.yaml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(folder)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish(TWO)
    (path := tmp_path / "warmgate.yaml").symlink_to("..data/warmgate.yaml")
    watch = file_watch.FileWatch(load_config(path), path, load_config)
    watch.publish, watch.reloads = publish, []
    task = asyncio.create_task(watch.follow(watch.reloads.append))
    await until(lambda: watch.reloads)
    yield watch
    task.cancel()


async def test_a_swapped_symlink_is_a_change(watched):
    watched.publish(TWO.replace("2", "3"))
    await until(lambda: watched.config.models[1].replicas == 3)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "the file is empty"),
        (TWO.replace("replicas", "replica"), "warmgate.yaml:4"),
        (TWO.replace("2", "{min: 3, max: 2}"), "`min` is above `max`"),
        (ONE, "has lost b"),
        (ONE + "  - source: b\n", "has lost its last lines"),
    ],
)
async def test_a_bad_or_half_written_file_changes_nothing(watched, text, why):
    before = watched.config
    watched.publish(text)
    watched.ask()
    await until(lambda: why in watched.note)
    assert watched.config == before
    watched.publish(TWO)
    await until(lambda: not watched.note and watched.is_valid)


async def test_a_model_goes_once_the_file_has_stood_still(watched, monkeypatch):
    watched.publish(ONE)
    await until(lambda: watched.note)
    monkeypatch.setattr(file_watch, "STILL_SECONDS", 0.1)
    await until(lambda: len(watched.config.models) == 1 and not watched.note)


async def test_when_asked_it_does_not_wait(watched, monkeypatch):
    monkeypatch.setattr(file_watch, "SETTLE_SECONDS", 600)
    watched.publish(TWO.replace("2", "3"))
    watched.ask()
    await until(lambda: watched.config.models[1].replicas == 3)
    await until(lambda: watched.reloads == [False, True])
