"""Adapters come, change and go in one real engine, which never restarts."""

import contextlib
import json
import shutil
import threading
from pathlib import Path

import openai
import pytest

from tests.support.adapters import write_adapter
from tests.support.gateways import chat
from tests.support.processes import http

pytestmark = pytest.mark.vllm
PROMPT = "The quick brown fox jumps over the lazy dog. " * 8 + "Once upon a time"


@pytest.fixture(scope="module")
def served(launch_once, chat_model):
    def write(**adapters):
        options = {"max_loras": 2, "max_model_len": 512}
        model = {"name": "m", "source": chat_model, "engine_args": options, "adapters": adapters}
        model["env"] = {"OMP_NUM_THREADS": "1"}  # beside other tests, two would wait for each other
        small = {"name": "sim", "source": "sim", "engine": "sim"}
        route = {"name": "r", "to": "m", "fallback": ["sim"]}
        return launch_once.file(model | {"adapter_folder": "folder"}, small, routes=[route])

    folder = launch_once.folder
    write_adapter(folder / "one", 1)
    made = launch_once.serve("-c", write(a="./one")).ready(400)
    made.write, made.folder = write, folder
    [before] = made.replicas(model="m")
    yield made
    assert made.replicas(model="m")[0]["parts"] == before["parts"]


def complete(served, model, tokens=6):
    answer = served.sdk().completions.create(
        model=model,
        prompt=PROMPT,
        temperature=0,
        max_tokens=tokens,
        extra_body={"ignore_eos": True},
    )
    assert answer.model == model
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens


def until_listed(served, name, root):
    def is_listed():
        return any((m.id, m.root) == (name, str(root)) for m in served.sdk().models.list())

    served.wait(is_listed)


@contextlib.contextmanager
def load(served, model):
    """Yields the answers so far. An error is one too."""
    answers, is_ending = [], threading.Event()

    def ask():
        while not is_ending.is_set():
            try:
                answers.append(complete(served, model)[0])
            except openai.APIError as error:
                answers.append(error)

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        served.wait(lambda: answers)
        yield answers
    finally:
        is_ending.set()
        for thread in threads:
            thread.join()


def test_each_gives_its_own_answer_and_one_is_replaced_under_load(served):
    folder = served.folder
    served.write(a="./one", b=write_adapter(folder / "two", 2))
    until_listed(served, "b", folder / "two")
    base, one, two = (complete(served, name) for name in "mab")
    assert len({base[0], one[0], two[0]}) == 3 and (one[1], two[1]) == (0, 0)
    assert complete(served, "a")[1] > 0

    # A third, from the folder, pushes one out, and says what the new weights must answer.
    write_adapter(folder / "folder/c", 3)
    three = complete(served, "c")[0]
    assert three not in (base[0], one[0], two[0]) and complete(served, "b")[0] == two[0]
    with load(served, "a") as answers:
        write_adapter(folder / "one", 3)
        served.wait(lambda: answers.count(three) >= 3)
        served.write(a="./two")
        served.wait(lambda: answers.count(two[0]) >= 3)
    assert set(answers) == {one[0], three, two[0]}
    assert complete(served, "a")[0] == two[0]
    assert [m.id for m in served.sdk().models.list()] == ["m", "sim", "a", "c", "r"]


def test_an_unfit_adapter_gets_a_clear_error_and_hurts_no_other_request(served):
    folder = served.folder / "folder"
    write_adapter(folder / "high", 1, rank=32, layers=1)
    write_adapter(folder / "narrow", 1, width=64)
    write_adapter(folder / "dora", 1, use_dora=True)
    Path(write_adapter(folder / "cut", 1), "adapter_model.safetensors").write_bytes(b"\1" * 99)
    causes = {"high": "rank is 32", "narrow": "another base", "dora": "DoRA", "cut": "cut short"}
    with load(served, "m") as answers:
        for name, words in causes.items():
            with pytest.raises(openai.UnprocessableEntityError, match=words):
                complete(served, name)
    assert len(set(answers)) == 1 and isinstance(answers[0], str)
    served.wait(lambda: "rank is 32" in "".join(served.status()["warnings"]))


def test_a_stream_outlives_its_adapters_files(served):
    source = write_adapter(served.folder / "folder/gone", 4)
    stream = served.sdk().chat.completions.create(
        **chat(model="gone"), stream=True, max_tokens=30, extra_body={"ignore_eos": True}
    )
    assert next(stream).model == "gone"
    shutil.rmtree(source)
    for seed, name in enumerate("xy"):
        write_adapter(served.folder / "folder" / name, seed)
        complete(served, name, 1)
    assert list(stream)[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", chat("word " * 600)),
        ("chat/completions", chat("word " * 6000, stream=True)),
        ("chat/completions", chat("hi", max_tokens=600, stop="e")),
        ("completions", {"prompt": [1] * 600}),
        ("responses", {"input": "word " * 600, "stream": True}),
        ("messages", chat("word " * 600, max_tokens=5, stream=True)),
    ],
)
def test_what_is_too_long_for_it_falls_back(served, path, body):
    status, headers, answer = http(f"{served.url}/v1/{path}", body | {"model": "r"})
    assert headers["x-warmgate-model"] == "sim", (status, answer)


def test_a_clients_mistake_does_not(served):
    body = chat(model="r", temperature=-1)
    status, headers, answer = http(f"{served.url}/v1/chat/completions", body)
    assert (status, headers["x-warmgate-model"]) == (400, "m") and json.loads(answer)["error"]
