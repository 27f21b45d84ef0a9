import json

import openai
import pytest

from tests.support.processes import http


@pytest.fixture(scope="module")
def sim(launch_once):
    return launch_once.sim(
        "--sim-cache-tokens", 2000, "--sim-step-seconds", 0.001, "--any-vllm-flag"
    )


@pytest.fixture
def client(sim):
    return openai.OpenAI(base_url=f"{sim.url}/v1", api_key="none", max_retries=0)


def test_text_depends_only_on_the_prompt_and_the_text_so_far(client):
    def complete(prompt, count):
        answer = client.completions.create(model="m", prompt=prompt, max_tokens=count)
        assert answer.usage.completion_tokens == count
        return answer.choices[0].text

    start = complete("a", 4)
    assert complete("a", 10) == start + complete("a" + start, 6) != complete("b", 10)


def test_a_chat_can_be_continued(client):
    question = [{"role": "user", "content": "a"}]
    whole = client.chat.completions.create(model="m", messages=question, max_tokens=6)
    text = whole.choices[0].message.content
    rest = client.chat.completions.create(
        model="m",
        messages=[*question, {"role": "assistant", "content": text[:8]}],
        max_tokens=4,
        stream=True,
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    )
    assert "".join(piece.choices[0].delta.content for piece in rest) == text[8:]


def test_the_cache_forgets_the_least_recently_used(client):
    def cached(letter):
        answer = client.completions.create(model="m", prompt=letter * 3200, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(letter) for letter in "xyxz"] == [0, 0, 799, 0]
    assert cached("x") == 799 and 0 < cached("y") < 799


@pytest.mark.parametrize(
    "body", [{}, {"prompt": 1}, {"prompt": "a", "max_tokens": "1"}, {"prompt": "a", "n": -1}, [1]]
)
def test_a_bad_request_is_a_400(sim, body):
    status, _, answer = http(f"{sim.url}/v1/completions", body)
    assert status == 400 and json.loads(answer)["error"]["message"]
