"""An adapter that vLLM refuses in its workers leaves an engine of several ranks whole."""

import json

import pytest

from tests.support.adapters import write_adapter
from tests.support.processes import http

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]


@pytest.mark.parametrize("sizes", [{"pipeline_parallel": 2}, {"tensor_parallel": 3}])
def test_the_next_adapter_loads_and_the_engine_lives(launch, chat_model, sizes):
    adapters = {"dora": write_adapter(launch.folder / "dora", 1, use_dora=True)}
    adapters |= {name: write_adapter(launch.folder / name, ord(name)) for name in "ab"}
    model = {"name": "m", "source": chat_model, "adapters": adapters, "cpus": 0.5, **sizes}
    model["engine_args"] = {"max_model_len": 256}
    served = launch.serve("-c", launch.file(model)).ready(500)

    def complete(name):
        body = {"model": name, "prompt": "Once upon a time", "temperature": 0, "max_tokens": 4}
        status, _, answer = http(f"{served.url}/v1/completions", body)
        return json.loads(answer)["choices"][0]["text"] if status == 200 else (status, answer)

    base, (status, refusal) = complete("m"), complete("dora")
    assert status == 422 and b"DoRA" in refusal
    texts = [complete(name) for name in "mab"]
    assert texts[0] == base and len(set(texts)) == 3 and all(type(one) is str for one in texts)
    assert served.replicas(state="ready", restarts=0)
