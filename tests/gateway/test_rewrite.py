import json
from email import message_from_bytes
from urllib.parse import parse_qs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from warmgate.gateway.request.rewrite import rewrite_form, rewrite_json
from warmgate.gateway.request.summary import ReadOptions, summarize
from warmgate.gateway.routes import FORWARDED

CHAT = FORWARDED["/v1/chat/completions"]


def rewritten(body, changes, piece_bytes=None):
    present = summarize(CHAT, body, ReadOptions(b"", 0, 128)).fields
    size = piece_bytes or len(body)
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(rewrite_json(pieces, changes, present))


def test_a_new_field_is_added_to_the_bytes_as_they_came():
    body = b'{ "seed" : 1.50,\n"model": "a"}\n'
    assert rewritten(body, {"priority": 1}) == b'{ "seed" : 1.50,\n"model": "a","priority":1}'


def test_a_field_is_replaced_however_it_is_spelled_and_however_often():
    body = b'{"priority":-1,"pri\\u006frity":-2,"user":"priority"}'
    assert rewritten(body, {"priority": 3}) == b'{"priority":3,"user":"priority"}'


@pytest.mark.parametrize(
    "value", [b"1" * 40, b'"\\ud83d"', b"NaN", b"1e400", b"0.10", b'[ "\\u00e9" ,{"model":1}]']
)
@pytest.mark.parametrize("padding", [0, 2**19])
def test_other_values_keep_their_bytes(value, padding):
    body = b'{"model":"a","x":%b,"user":"%b"}' % (value, b"u" * padding)
    result = rewritten(body, {"model": "b"})
    assert b'"x":' + value + b"," in result
    assert json.loads(result)["model"] == "b"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-le"])
def test_every_encoding_that_vllm_reads(encoding):
    body = '{"model":"a","user":"é"}'.encode(encoding)
    assert json.loads(rewritten(body, {"model": "b"})) == {"model": "b", "user": "é"}


def test_an_encoded_value_is_taken_as_it_is():
    assert rewritten(b'{"input":"a"}', {"input": Raw(b"[1.0 ]")}) == b'{"input":[1.0 ]}'


NAMES = st.sampled_from(["priority", "cache_salt", "stream_options", "user", "}"])
VALUES = st.integers() | st.text('{}",\\é\ud83d ') | st.dictionaries(NAMES, st.booleans())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(NAMES, VALUES),
    st.dictionaries(NAMES, VALUES | st.none()),
    st.sampled_from([None, 4, 7]),
    st.sampled_from([None, 9]),
)
def test_the_engine_reads_the_changes_and_nothing_else(document, changes, piece_bytes, indent):
    body = json.dumps(document, indent=indent).encode() + b" " * (indent or 0)
    seen = json.loads(rewritten(body, changes, piece_bytes))
    wanted = {name: value for name, value in (document | changes).items() if value is not None}
    assert {name: value for name, value in seen.items() if value is not None} == wanted


def test_a_forms_field_is_replaced_and_its_file_is_left_alone():
    audio = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n\x00\xff'
    body = (
        b'--cut\r\nContent-Disposition: form-data; name="file"; filename="model"\r\n\r\n%b\r\n'
        b"--cut\r\ncontent-disposition: form-data; name=model\r\n\r\nold\r\n--cut--\r\n" % audio
    )
    kind = 'multipart/form-data; boundary="cut"'
    result = b"".join(rewrite_form([body[:9], body[9:]], {"model": "new"}, kind))
    parts = message_from_bytes(b"Content-Type: %b\r\n\r\n%b" % (kind.encode(), result))
    assert [
        (part.get_param("name", header="content-disposition"), part.get_payload(decode=True))
        for part in parts.get_payload()
    ] == [("model", b"new"), ("file", audio)]


def test_a_field_of_an_urlencoded_form_is_replaced():
    kind = "application/x-www-form-urlencoded"
    [result] = rewrite_form([b"m%6fdel=old&language=fr"], {"model": "a&b"}, kind)
    assert parse_qs(result.decode()) == {"language": ["fr"], "model": ["a&b"]}
