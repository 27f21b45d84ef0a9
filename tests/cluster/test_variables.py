"""`${NAME}` on a real node, whose environment is not the controller's."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.ray_cluster import given_to

pytestmark = pytest.mark.slow
ON_NODE, AT_READER = "the-nodes-secret", "the-readers-secret"
READ_STORE = (
    "[kv._internal_kv_get(key, namespace='warmgate').decode() for kv in"
    " [ray.experimental.internal_kv] for key in kv._internal_kv_list('', namespace='warmgate')]"
)


def test_secrets_reach_their_engines_and_are_shown_nowhere(cluster, launch):
    (talker := launch.folder / "vllm").write_text(
        "#!/bin/sh\n"
        'echo "Error: $KEY $1 $(for w; do [ "$v" != --config ] || cat $w; v=$w; done)"; exit 1\n'
    )
    talker.chmod(0o755)
    (launch.folder / "weights.gguf").touch()
    secrets = {"engine_args": {"otlp_traces_endpoint": "${SECRET}"}, "env": {"KEY": "${SECRET}"}}
    reader = {"SECRET": AT_READER, "ONLY_AT_READER": "1"}
    cluster.add(env={"SECRET": ON_NODE})
    served = cluster.serve(
        {"source": "good", "engine": "sim", **secrets},
        {"name": "bad", "source": "weights.gguf", "executable": str(talker), **secrets},
        {"source": "unset", "engine": "sim", "env": {"KEY": "${ONLY_AT_READER}"}},
        env=reader,
    )
    [good] = served.until_ready(1)
    flags, environment = given_to(good["parts"][0])
    assert AT_READER in Path(flags["config"]).read_text() and AT_READER not in str(flags)
    assert [name for name, value in environment.items() if value == ON_NODE] == ["KEY"]
    [bad] = served.wait(lambda: [r for r in served.replicas(model="bad") if r["last_failure"]])
    assert "Error: ${SECRET} serve" in bad["last_failure"] and re.search(
        r"otlp.traces.endpoint\W+\$\{SECRET}", bad["last_failure"]
    )
    served.wait(
        lambda: "${ONLY_AT_READER} is not set" in served.replicas(model="unset")[0]["reason"]
    )

    cluster.until_ready()
    stored = served.wait(lambda: [one for one in cluster.ask_ray(READ_STORE) if '"good"' in one])
    plan = served.ask("plan", "-c", launch.folder / "warmgate.yaml", "--json").stdout
    assert {"model": "good", "action": "none"}.items() <= json.loads(plan)["changes"][0].items()
    shown = [*stored, plan, str(served.status()), str(cluster.http(cluster.head, "/status.json"))]
    for folder in (launch.folder, Path(os.environ["XDG_STATE_HOME"])):  # Ray's logs and ours
        shown += [path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()]
    assert not [text for text in shown if ON_NODE in text or AT_READER in text]
