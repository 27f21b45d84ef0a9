"""The OpenAI Agents SDK, over two gateway processes and a real Valkey or Redis."""

import itertools
import signal

import agents
import openai
import pytest

from tests.support.stores import settings, two_gateways

pytestmark = pytest.mark.slow
ROUNDS = 5


async def test_a_loop_of_tool_calls_outlives_an_engine(launch, valkey):
    flags = "--sim-tool-rounds", ROUNDS, "--reasoning-parser", "any"
    sims = [launch.sim(*flags) for _ in range(2)]
    file = settings(launch, store=valkey.url, responses={"keep_days": 1})
    ports = itertools.cycle(
        int(one.url.rpartition(":")[2]) for one in two_gateways(launch, sims, file)
    )
    bodies, replicas, commands = [], [], []

    async def take_turns(request):
        request.url = request.url.copy_with(port=next(ports))
        bodies.append(request.content)

    async def note_replica(response):
        replicas.append(response.headers["x-warmgate-replica"])

    @agents.function_tool
    def run(command: str) -> str:
        commands.append(command)
        return f"The output of step {len(commands)}. " * 200

    hooks = {"request": [take_turns], "response": [note_replica]}
    http = openai.DefaultAsyncHttpxClient(event_hooks=hooks)
    client = openai.AsyncOpenAI(
        base_url="http://127.0.0.1/v1", api_key="sk-a", max_retries=0, http_client=http
    )
    agent = agents.Agent(
        "worker",
        tools=[run],
        model=agents.OpenAIResponsesModel("m", client),
        model_settings=agents.ModelSettings(temperature=0),
    )
    agents.set_tracing_disabled(True)
    result = agents.Runner.run_streamed(agent, "Please run it.", auto_previous_response_id=True)
    killed = None
    async for event in result.stream_events():
        is_call = getattr(getattr(event, "data", None), "type", "").endswith("arguments.delta")
        if is_call and len(commands) == 2 and not killed:
            [killed] = [sim for sim in sims if replicas[-1].endswith(f":{sim.port}")]
            killed.process.send_signal(signal.SIGKILL)
    assert killed and len(commands) == ROUNDS and result.final_output
    assert all(b'"previous_response_id":"resp_' in body for body in bodies[1:])
    assert not any(b"step 1." in body for body in bodies[2:])  # each turn is sent only once
    assert len(set(replicas[1:3])) == len(set(replicas[3:])) == 1 and len(set(replicas)) == 2
