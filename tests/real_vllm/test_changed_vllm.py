"""A vLLM whose insides have other names, as a later release may. It must serve all the same."""

import json
import os
import re
import shutil
from pathlib import Path

import jsonschema
import pytest

from tests.support.models import vllm_path
from tests.support.processes import http
from tests.support.thinking import PATHS, assemble, request, schema_of
from tests.support.waiting import thorough
from warmgate.engine.node.find_vllm import package_folders

pytestmark = pytest.mark.vllm
PRIVATE = r"_create_grammar|_all_token_ids|_get_reasoner|_get_constraint_bounds"


def renamed(folder, names):
    """A copy of the package, for PYTHONPATH, in which those names end in another word."""
    [packages] = package_folders(Path(vllm_path()))
    shutil.copytree(packages / "vllm", folder / "vllm", copy_function=os.symlink)
    pattern, changed = re.compile(rf"\b({names})\b"), set()
    for path in folder.glob("vllm/**/*.py"):
        if found := pattern.findall(text := path.read_text()):
            path.unlink()
            path.write_text(pattern.sub(r"\1_anew", text))
            changed.update(found)
    assert len(changed) >= 3, changed
    return str(folder)


@pytest.mark.parametrize(
    ("names", "lost"),
    [
        (f"{PRIVATE}|grammar_init|get_next_output_text", "cannot replay streams"),
        thorough(f"{PRIVATE}|append_output_token_ids", "cannot replay structured output"),
        thorough(PRIVATE, None),
    ],
)
async def test_it_loses_at_most_resuming_and_status_says_so(launch, chat_model, names, lost):
    model = {"name": "m", "source": chat_model, "engine_args": {"max_model_len": 512}}
    model["engine_args"]["structured_outputs_config"] = {
        "backend": "xgrammar",
        "disable_any_whitespace": True,
    }
    model["env"] = {"PYTHONPATH": renamed(launch.folder / "changed", names)}
    served = launch.serve("-c", launch.file(model)).ready(500)
    shown = served.ask("status").stdout
    assert lost in shown if lost else "replay" not in shown

    schema = schema_of("city")
    body = request("chat", "Give facts about Paris as JSON.", 40, schema=schema)
    text = (await assemble(served.url, "chat", body))["choices"][0]["message"]["content"]
    jsonschema.validate(json.loads(text), schema)
    for api, path in PATHS.items():
        body = request(api, "Hello", 2)
        assert await assemble(served.url, api, body)
        body.pop("stream_options", None)
        assert http(served.url + path, body | {"stream": False})[0] == 200
