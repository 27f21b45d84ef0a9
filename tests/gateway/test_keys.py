"""Keys and tokens as people write them down."""

import pytest

from tests.support.waiting import until
from warmgate.engine.config.file_watch import Poller
from warmgate.gateway.tenants.keys import Keys, KeysError
from warmgate.routing.protocol.secrets import split_secrets


@pytest.mark.parametrize(
    "text",
    [
        "one\ntwo",
        "one, two,\r\n",
        "one\rtwo\r",
        "one  # first\ntwo  # second, temporary",
        "one\t#first, temporary\ntwo\xa0# second, temporary",
        "one# first, temporary\ntwo",
        "one,two,#three,four",
        "  # three, four\none,two # five",
        "one // first, temporary\n; three, four\ntwo ; second, temporary",
        "one\n\ufeff# a second file, joined\n\u200btwo",
        "one # page\x0cthree\u2028four\ntwo",
    ],
)
def test_no_word_of_a_comment_is_a_key(text):
    assert split_secrets(text) == ["one", "two"]


@pytest.mark.parametrize("key", ["a#b", "a#", "//ab+/=", "a;b", "correct horse", "a//b", "p@$$"])
def test_a_key_may_hold_anything_but_a_comma(key):
    assert split_secrets(f"{key}\n{key}, other\n{key}  # a note, too") == [key, key, "other", key]


def test_what_may_be_a_comment_ends_its_line():
    assert split_secrets("one#my note, temporary\ntwo") == ["one#my note", "two"]


def test_a_variable_that_is_all_comment_does_not_leave_the_gateway_open():
    with pytest.raises(KeysError, match="cannot start with #"):
        Keys({"WARMGATE_API_KEYS": "#key"}, Poller)


def test_keys_that_look_like_a_slip_are_pointed_out_and_not_shown(caplog):
    Keys({"WARMGATE_API_KEYS": 'good,"quoted",one two'}, Poller)
    assert "2 of the API keys" in caplog.text and "quoted" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
async def test_a_file_with_notes_at_the_start_and_after_an_edit(rig, engine, tmp_path, encoding):
    (file := tmp_path / "keys").write_text("one  # Zoë, temporary\r\n", encoding)
    env = {"WARMGATE_API_KEYS_FILE": str(file), "WARMGATE_API_KEYS": "two # ours, other"}
    gateway = await rig.gateway(engine, env=env)

    async def opens(key):
        return (await gateway.get("/v1/models", headers={"x-api-key": key})).ok

    assert [await opens(key) for key in ("one", "two", "temporary", "other")] == [1, 1, 0, 0]
    file.write_text("three # was one, one\r\n", encoding)
    await until(lambda: opens("three"))
    assert not await opens("one")
