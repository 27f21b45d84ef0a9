"""Chat, embeddings and reranking behind one URL."""

import json
import math
import operator

import anthropic
import openai
import pytest

from tests.support.gateways import chat
from tests.support.models import CHAT_MODEL, vllm_path
from tests.support.processes import http
from tests.support.stores import TENANTS_IN_A_FILE, usage_report
from tests.support.waiting import wait_for

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def served(launch_once):
    file = launch_once.file(
        {
            "name": "chat",
            "source": CHAT_MODEL,
            "engine_args": {"max-model-len": 777, "response_role": "${ROLE}"},
        },
        {
            "name": "embed",
            "source": "sentence-transformers/all-MiniLM-L6-v2",
            "executable": vllm_path(),
            "engine_args": {"runner": "pooling"},
        },
        {"name": "rerank", "source": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    )
    return launch_once.serve("-c", file, env={"ROLE": "a-secret-role"}).ready(580)


def direct(served, model):
    return served.replicas(model=model)[0]["url"]


def test_a_batch_of_prompts_as_the_first_call(served):
    answer = served.sdk().completions.create(
        model="chat",
        prompt=["1, 2, 3, 4,", "a, b, c, d,", "Monday, Tuesday, Wednesday,"],
        top_p=0.9,
        temperature=0,
        max_tokens=12,
        stop=[","],
        extra_body={"include_stop_str_in_output": True},
    )
    assert [(c.index, c.text) for c in answer.choices] == [
        (0, " 5,"),
        (1, " e,"),
        (2, " Thursday,"),
    ]


def test_engine_args_reach_vllm(served):
    models = {model.id: model for model in served.sdk().models.list()}
    assert set(models) == {"chat", "embed", "rerank"}
    assert models["chat"].max_model_len == 777


def test_a_variable_reaches_vllm_and_not_its_log(served):
    answer = served.sdk().chat.completions.create(**chat(model="chat", max_tokens=1))
    assert answer.choices[0].message.role == "a-secret-role"
    log = served.ask("logs", "chat-0", "--lines", 100_000).stdout
    assert "'response_role': '${ROLE}'" in log and "a-secret-role" not in log


async def test_embeddings(served):
    request = {"model": "embed", "input": ["a cat", "a kitten", "income tax"]}
    cat, kitten, tax = (row.embedding for row in served.sdk().embeddings.create(**request).data)
    assert len(cat) == 384 and math.dist(cat, kitten) < math.dist(cat, tax)
    again = await served.sdk(kind=openai.AsyncOpenAI).embeddings.create(**request)
    assert again.data[0].embedding == pytest.approx(cat, abs=1e-5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/rerank", {"model": "rerank", "query": "Where is Paris?", "documents": ["France"]}),
        ("/score", {"model": "rerank", "text_1": "Where is Paris?", "text_2": "France"}),
        ("/classify", {"model": "rerank", "input": "Paris"}),
        ("/pooling", {"model": "embed", "input": "Paris"}),
    ],
)
def test_pooling_routes_answer_as_they_do_directly(served, path, body):
    through, straight = (
        json.loads(http(url + path, body, served.token)[2])
        for url in (served.url, direct(served, body["model"]))
    )
    rows = "results" if "rerank" in path else "data"
    assert through[rows] == straight[rows] and through[rows]


@pytest.fixture(scope="module")
def counting(served, launch_once):
    """A gateway with tenants and stored responses, before the same engines."""
    sections = {"tenants": TENANTS_IN_A_FILE, "responses": {"keep_days": 1}}
    (file := launch_once.folder / "tenants.yaml").write_text(json.dumps(sections))
    state = {"XDG_STATE_HOME": str(launch_once.folder / "state")}
    engines = [direct(served, model) for model in ("chat", "embed", "rerank")]
    proxy = launch_once.proxy(
        engines, "-c", file, env=state | {"WARMGATE_UPSTREAM_KEYS": served.token}
    )
    proxy.state = state
    return proxy


def test_usage_is_the_sum_of_what_clients_were_told(counting):
    sdk = openai.OpenAI(base_url=f"{counting.url}/v1", api_key="sk-a", max_retries=0)
    claude = anthropic.Anthropic(base_url=counting.url, api_key="sk-a", max_retries=0)
    question, told = "Count to ten, in words. " * 30, {}

    def add(model, prompt, cached=0, completion=0):
        before = told.get(("a", model), [0] * 4)
        told["a", model] = list(map(operator.add, before, (1, prompt, cached, completion)))

    def add_older(usage):
        cached = usage.prompt_tokens_details.cached_tokens
        add("chat", usage.prompt_tokens, cached, usage.completion_tokens)

    asking = {"stream": True, "stream_options": {"include_usage": True}}
    for create, body in (
        (sdk.chat.completions.create, chat(question, model="chat")),
        (sdk.completions.create, {"model": "chat", "prompt": question}),
    ):
        body |= {"max_tokens": 4, "temperature": 0}
        add_older(create(**body).usage)
        add_older(usage := list(create(**body, **asking))[-1].usage)
        assert all(event.choices and not event.usage for event in create(**body, stream=True))
        add_older(usage)  # the same request, on a cache as warm
    body = {"model": "chat", "input": question, "max_output_tokens": 4}
    last_event = list(sdk.responses.create(**body, stream=True))[-1]
    for usage in (sdk.responses.create(**body).usage, last_event.response.usage):
        cached = usage.input_tokens_details.cached_tokens
        add("chat", usage.input_tokens, cached, usage.output_tokens)
    body = chat(question, model="chat", max_tokens=4)
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    for usage in (claude.messages.create(**body).usage, streamed.usage):
        cached, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        add("chat", usage.input_tokens + cached + (written or 0), cached, usage.output_tokens)
    add("embed", sdk.embeddings.create(model="embed", input=["a", question]).usage.prompt_tokens)
    for path, body in (
        ("/v1/rerank", {"model": "rerank", "query": "Paris", "documents": ["France", "Peru"]}),
        ("/score", {"model": "rerank", "text_1": "Paris", "text_2": "France"}),
        ("/classify", {"model": "rerank", "input": "Paris"}),
        ("/pooling", {"model": "embed", "input": "Paris"}),
        ("/v1/embeddings", {"model": "embed", "input": "Paris", "encoding_format": "bytes"}),
        ("/v2/embed", {"model": "embed", "texts": ["Paris"]}),
    ):
        status, headers, answer = http(counting.url + path, body, "sk-a")
        assert status == 200, answer
        said = json.loads(headers.get("metadata") or answer)
        billed = said.get("meta", {}).get("billed_units", {}).get("input_tokens")
        add(body["model"], billed or said["usage"]["prompt_tokens"])

    def reported():
        return {key: row for key, row in usage_report(env=counting.state).items() if key[0] == "a"}

    assert told["a", "chat"][2] > 0
    wait_for(lambda: reported() == told, 20, lambda: f"{reported()}\n{told}")


def test_a_stored_chain_is_the_conversation_sent_whole(counting):
    sdk = openai.OpenAI(base_url=f"{counting.url}/v1", api_key="sk-b", max_retries=0)
    greedy = {"model": "chat", "temperature": 0, "max_output_tokens": 16}
    opening = "Please read this with care. " * 30 + "My name is Ada."
    first = sdk.responses.create(input=opening, **greedy)
    call = {"type": "function_call", "call_id": "c", "name": "age", "arguments": "{}"}
    items = [call, {"type": "function_call_output", "call_id": "c", "output": "36"}]
    with sdk.responses.stream(input=items, previous_response_id=first.id, **greedy) as stream:
        second = [*stream][-1].response
    question = {"role": "user", "content": "What is my name?"}
    third = sdk.responses.create(input=[question], previous_response_id=second.id, **greedy)
    said = [{"role": "assistant", "content": one.output_text} for one in (first, second)]
    history = [{"role": "user", "content": opening}, said[0], *items, said[1], question]
    whole = sdk.responses.create(input=history, store=False, **greedy)
    assert third.output_text == whole.output_text and third.output_text
    assert third.usage.input_tokens == whole.usage.input_tokens
    assert third.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2
    assert sdk.responses.retrieve(second.id).output_text == second.output_text
    assert len(list(sdk.responses.input_items.list(third.id))) == len(history)
