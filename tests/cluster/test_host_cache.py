"""`host_cache` under `serve`, on a real Ray with simulated engines."""

import json

import pytest

from tests.support.explained import text
from tests.support.gateways import chat
from tests.support.processes import http

pytestmark = pytest.mark.slow


def test_a_replica_pulls_what_one_that_is_full_has_computed(launch):
    model = {"source": "m", "engine": "sim", "replicas": 2, "max_requests": 1}
    served = launch.serve("-c", launch.file(model | {"host_cache": "200GiB"})).ready()
    served.until_ready(2)

    def is_pulled():
        turns = [text(2000), "Why?"]
        with served.sdk().chat.completions.create(
            **chat(*turns, max_tokens=9000, stream=True)
        ) as stream:
            next(stream)
            body = chat(*turns, "Because.", "Sure?", max_tokens=1)
            _, headers, answer = http(f"{served.url}/v1/chat/completions", body)
            assert headers["x-warmgate-replica"] != stream.response.headers["x-warmgate-replica"]
        return json.loads(answer)["usage"]["prompt_tokens_details"]["cached_tokens"] > 2000

    served.wait(is_pulled, 30)  # The gateway first has to read the engines' metrics.
