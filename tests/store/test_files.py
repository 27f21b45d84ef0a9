"""Clusters on one machine, with no `store`."""

import json
import sqlite3
from pathlib import Path

import pytest
import yaml

from tests.support.gateways import chat
from tests.support.processes import http, warmgate
from tests.support.stores import usage_report
from tests.support.tenants import entry
from tests.support.waiting import wait_for
from warmgate.gateway.store.files import claim


def test_a_file_follows_its_config_through_a_move_but_not_to_a_copy(tmp_path):
    def file(name, *keys):
        (tmp_path / name).touch()
        return claim(tmp_path / "state", str(tmp_path / name), keys).name

    (tmp_path / "link").symlink_to("first")
    assert file("first", "a") == file("first", "b") == file("link", "b") == "store.sqlite"
    copy = file("copy", "b", "c")
    assert copy != "store.sqlite"
    (tmp_path / "copy").unlink()
    assert file("stranger", "d") != copy == file("moved", "c") != file("copy", "c")


@pytest.mark.slow
def test_two_share_nothing_and_the_first_keeps_what_a_release_stored(launch):
    env, sim = {"XDG_STATE_HOME": str(launch.folder)}, launch.sim()
    (state := launch.folder / "warmgate").mkdir()
    with sqlite3.connect(state / "store.sqlite") as db:
        db.executescript(Path(__file__).with_name("format_1").joinpath("sqlite.sql").read_text())
    old = usage_report(env=env)
    files, urls = [launch.folder / f"{name}.yaml" for name in ("production", "staging")], []
    for file in files:
        tenants = [entry(file.stem) | {"name": "a"}]
        file.write_text(yaml.safe_dump({"tenants": tenants, "responses": {"keep_days": 1}}))
        urls.append(launch.proxy([sim.url], "-c", file, env=env).url)
    assert old and [usage_report("-c", file, env=env) for file in files] == [old, {}]
    assert http(f"{urls[1]}/v1/chat/completions", chat(), "sk-staging")[0] == 200
    wait_for(lambda: usage_report("-c", files[1], env=env))
    assert usage_report("-c", files[0], env=env) == old
    body = {"model": "m", "input": "A secret", "max_output_tokens": 2}
    id = json.loads(http(f"{urls[0]}/v1/responses", body, "sk-production")[2])["id"]
    for url, file, status in zip(urls, files, (200, 404), strict=True):
        for one in (id, "resp_1"):
            assert http(f"{url}/v1/responses/{one}", key=f"sk-{file.stem}")[0] == status
    assert "staging.yaml" in warmgate("usage", env=env).stderr
