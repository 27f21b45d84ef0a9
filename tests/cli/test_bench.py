import json

import pytest

from tests.support.processes import warmgate

pytestmark = pytest.mark.slow


def test_chats_and_a_trace(launch):
    sims = [launch.sim("--sim-step-seconds", 0.001, "--max-model-len", 3000) for _ in range(2)]
    url, plot = launch.proxy([sim.url for sim in sims]).url, launch.folder / "plot.png"
    done = warmgate("bench", "--url", url, "--chats", 6, "--turns", 3, "--json", "--plot", plot)
    found = json.loads(done.stdout)
    assert (done.returncode, found["requests"], len(found["replicas"])) == (0, 18, 2)
    assert 0.5 < found["hit_rate"] < 0.9 and found["time_to_first_token"]["mean"] > 0
    assert plot.read_bytes().startswith(b"\x89PNG")

    trace = launch.folder / "trace.jsonl"
    rows = [
        {
            "timestamp": 100 * n,
            "input_length": 512 * size,
            "output_length": 2,
            "hash_ids": [*range(size)],
        }
        for n, size in enumerate([2, 4, 9])
    ]
    trace.write_text("\r\n".join(map(json.dumps, rows)), "utf-16")
    done = warmgate("bench", "--url", f"{url}/v1", "--trace", trace)
    assert done.returncode == 1 and "maximum context length" in done.stdout and "33." in done.stdout

    trace.write_text('\n{"timestamp": 1}')
    done = warmgate("bench", "--url", url, "--trace", trace)
    assert done.returncode == 2 and "trace.jsonl:2:" in done.stderr
    trace.write_text(json.dumps(rows[1] | {"input_length": 64}))
    assert "one for each 512" in warmgate("bench", "--url", url, "--trace", trace).stderr
    assert "It has: m" in warmgate("bench", "--url", url, "--model", "x").stderr
