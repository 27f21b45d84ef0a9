import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.gateways import chat
from tests.support.spellings import CHAT, MESSAGES, RESPONSES, billing, spellings, text
from warmgate.gateway.routes import FORWARDED
from warmgate.routing.cache.forks import Forks
from warmgate.routing.cache.key import Api, read_prompt
from warmgate.routing.cache.prompt import MAX_BLOCKS, PromptBuilder
from warmgate.routing.cache.turns import MAX_ITEMS, MEDIA_BYTES

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"a": 1, "b": 2}}}


def hashes(body, seed=0, **options):
    return read_prompt(body, seed, **options).hashes


def image(data):
    return {"type": "image_url", "image_url": {"url": data}}


@pytest.mark.parametrize(
    "change",
    [
        {"cache_salt": "x"},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template": "x"},
        {"documents": [{"text": "x"}]},
        {"messages": [{"role": "user", "content": "s"}, {"role": "user", "content": "u"}]},
    ],
)
def test_what_the_cache_depends_on_changes_every_hash(change):
    assert not set(hashes(chat("s", "u"))) & set(hashes(chat("s", "u") | change))


def test_what_it_does_not_depend_on_changes_none():
    plain = chat("s", "u", "a", "u", tools=[TOOL])
    other = json.loads(json.dumps(plain, sort_keys=True, indent=3)) | {
        "seed": 1,
        "cache_salt": None,
    }
    other["tools"][0]["function"]["parameters"] = {"b": 2, "a": 1}
    other["messages"][1]["content"] = [{"type": "text", "text": "u", "cache_control": {"a": 1}}]
    other["messages"][2] |= {"refusal": None, "tool_calls": []}
    assert hashes(other) == hashes(plain)


def prompt_of(path, body):
    return read_prompt(body, 0, FORWARDED[path].dialect.api)


SPELLINGS = spellings("Topic")


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_conversation_is_one_prompt(name):
    own, usual = (replace(prompt_of(*SPELLINGS[one]), outline=None) for one in (name, CHAT))
    assert own == usual


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_piece_counts_in_the_order_of_a_template(path):
    whole, written = prompt_of(*SPELLINGS[path]), json.dumps(SPELLINGS[path][1])
    pieces = ["And kind", "Reads a file", "Thanks", "should look", "Let me see", "txt", "Line two"]
    assert len(whole.hashes) == len(pieces) and whole.replies == {3: 6} and whole.opening == 2
    for position, piece in enumerate(pieces):
        other = prompt_of(path, json.loads(written.replace(piece, "other"))).hashes
        assert other[:position] == whole.hashes[:position]
        assert not set(other[position:]) & set(whole.hashes)


def test_the_effort_of_reasoning_counts_in_every_dialect_and_a_budget_does_not():
    def with_(path, **options):
        return prompt_of(path, SPELLINGS[path][1] | options).hashes

    high, off = with_(CHAT, reasoning_effort="high"), with_(CHAT, reasoning_effort="none")
    assert with_(RESPONSES, reasoning={"effort": "high", "summary": "auto"}) == high != off
    assert with_(MESSAGES, output_config={"effort": "high"}) == high
    assert with_(MESSAGES, thinking={"type": "disabled"}) == off
    assert with_(MESSAGES, thinking={"type": "enabled", "budget_tokens": 2000}) == with_(CHAT)


def test_a_billing_line_counts_where_vllm_keeps_it():
    def as_responses(number):
        message = {"role": "system", "content": [text(billing(number), "input_text")]}
        return hashes({"input": [message]}, api=Api.RESPONSES)

    assert as_responses(1) != as_responses(2)
    assert hashes(chat(billing(1))) != hashes(chat(billing(2)))
    assert hashes(chat(f"s\n{billing(1)}", "u")) != hashes(chat(f"s\n{billing(2)}", "u"))


def test_an_image_is_the_same_in_every_dialect():
    url, source = "data:image/png;base64,AA", {"media_type": "image/png", "data": "AA"}
    detailed = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    items = chat([{"type": "input_image", "image_url": url}])["messages"]
    assert hashes(chat([detailed])) == hashes({"input": items}, api=Api.RESPONSES)
    assert hashes(chat([detailed])) == hashes(
        chat([{"type": "image", "source": source}]), api=Api.MESSAGES
    )


def test_a_plain_chat_hashes_as_in_the_first_release():
    """So that old and new gateways, side by side, share its prefixes."""
    assert hashes(chat("s" * 600, "u", "a", "u"), 1)[-1] == 6042127458053581296


def paths_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from paths_in(value[key])


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_value_of_any_type_anywhere_still_gives_a_prompt(path):
    deep = "[" * 1000 + "]" * 1000
    odd = [None, 2**70, "", "\ud800", deep, [], [[]], [None], [{}], {}, {"type": [], "text": 1}]
    for body in [body for route, body in spellings("Topic").values() if route == path]:
        for holder, key in list(paths_in(body)):
            before = holder[key]
            for holder[key] in odd:
                prompt = prompt_of(path, body)
                assert 0 <= prompt.opening < max(1, len(prompt.hashes))
            holder[key] = before


def test_hashes_are_keyed():
    assert not set(hashes(chat("s", "u"), 1)) & set(hashes(chat("s", "u"), 2))


def test_short_chats_under_one_system_prompt_are_told_apart():
    first, second = (read_prompt(chat("s" * 9000, text), 0) for text in "ab")
    assert first.hashes[:-1] == second.hashes[:-1] and first.hashes[-1] != second.hashes[-1]
    later = read_prompt(chat("s" * 9000, "a", "reply", "more"), 0)
    assert (
        Forks().conversation(first) == Forks().conversation(later) != Forks().conversation(second)
    )


def test_images_count_by_digest_and_not_by_size():
    first, second = (read_prompt(chat(["look", image("A" * 99_999 + end)]), 0) for end in "ab")
    assert first.hashes[0] == second.hashes[0] and first.hashes[1] != second.hashes[1]
    assert (first.size, first.is_text) == (4 + MEDIA_BYTES, False)


@given(
    st.lists(st.text(max_size=5).map(lambda text: text * 400), min_size=2, max_size=6), st.text()
)
def test_a_longer_chat_keeps_every_hash(texts, more):
    shorter = hashes(chat(*texts))
    assert hashes(chat(*texts, more))[: len(shorter)] == shorter


@pytest.mark.parametrize("start", ["word " * 2000, list(range(2500))])
def test_a_longer_prompt_keeps_all_but_its_last_block(start):
    shorter, longer = (read_prompt({"prompt": prompt}, 0) for prompt in (start, start * 2))
    assert longer.hashes[: len(shorter.hashes) - 1] == shorter.hashes[:-1]
    assert shorter.size == 10_000 and shorter.ends[-2] >= 10_000 - 512
    assert hashes({"prompt": [start, start]})[: len(shorter.hashes)] == shorter.hashes


def test_the_number_of_blocks_is_bounded():
    prompt = read_prompt(chat(*"a" * 4000), 0)
    assert (len(prompt.hashes), prompt.size) == (MAX_BLOCKS, 4000)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: {"messages": items},
        lambda items: {"messages": [items]},
        lambda items: {"messages": [{"role": "user", "content": [[one] for one in items]}]},
        lambda items: {"input": items},
    ],
)
def test_items_past_the_limit_are_one_block_that_still_tells_prompts_apart(wrap, monkeypatch):
    few, blocks = hashes(wrap(["a"] * 3000)), []
    add = PromptBuilder.add
    monkeypatch.setattr(PromptBuilder, "add", lambda *given: blocks.append(add(*given)))
    many, other = (hashes(wrap(["a"] * 50_000 + [last])) for last in "ab")
    assert many[:-1] == other[:-1] == few[:-1] and many[-1] != other[-1]
    assert len(blocks) <= 2 * MAX_ITEMS


def test_images_count_by_digest_wherever_they_stand():
    picture = {"type": "input_image", "image_url": "A" * 99_999}
    output = {"input": [{"type": "function_call_output", "call_id": "1", "output": [picture]}]}
    assert read_prompt(output, 0, Api.RESPONSES).size < 2 * MEDIA_BYTES
    assert read_prompt({"messages": [chat([picture])["messages"]]}, 0).size == MEDIA_BYTES
