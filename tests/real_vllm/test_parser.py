"""What we write is what vLLM's own parser takes, for every option that it has."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import vllm_parser
from tests.support.models import vllm_path
from tests.support.processes import warmgate
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.engine_args import flag_of, objection
from warmgate.engine.config.vllm_options import SHORT, known_options, option_name
from warmgate.engine.node.engine_secrets import hide_secrets

pytestmark = pytest.mark.vllm
# By kind: what the file says, and the flags that a person would type for it. F is the flag.
FORMS = {
    "switch": {"true": "F", '"true"': "F", "on": "F", "1": "F", "false": "NO", "0": "NO"},
    "flag": {"true": "F", "yes": "F", "false": "", '"false"': ""},
    "whole": {"8": "F 8", '"8"': "F 8", "8.0": "F 8", "1e3": "F 1000", "-1": "F -1", "null": ""},
    "text": {"x": "F x", "0.5": "F 0.5", "-x": "F=-x", "[a, b]": "F a,b", "off": "F off"},
    "json": {"{}": "F {}", "'{}'": "F {}", "[a]": """F '["a"]'""", "{key: 1}": """F '{"key":1}'"""},
    "list": {"[1, 2]": "F 1 2", "1": "F 1", "[a=b]": "F a=b", "[all]": "F all", "[]": ""},
    "repeated": {"a.B": "F a.B", "[a.B, c.D]": "F a.B F c.D"},
}
SPECIAL = {
    "lora_modules: {a: /x, b: /y}": "--lora-modules a=/x b=/y",
    "lora_modules: [{name: a, path: /x}]": "--lora-modules a=/x",
    "allowed_origins: 'https://a'": """--allowed-origins '["https://a"]'""",
    "no_enforce_eager: false": "--enforce-eager",
    "no-enable-prefix-caching: true": "--no-enable-prefix-caching",
    "disable_log_requests: false": "--enable-log-requests",
    "cc: {mode: 3}": "-cc.mode=3",
    "cc.pass_config.eliminate_noops: false": "-cc.pass_config.eliminate_noops=false",
    "hf_overrides.a+: b,c": """--hf-overrides '{"a": ["b", "c"]}'""",
    "q: fp8": "-q fp8",
    "O: 1": "-O1",
    "max_model_len: 8k": "--max-model-len 8000",
}
LINES = [
    "-dp 16 -ep --enable-eplb --num-redundant-experts 32 -dpl 8 -dpa 10.0.0.1 -asc 8",
    "-tp 16 -dp 2 -ep --api-key hunter2 --hf-token hunter2 --host 0.0.0.0 --port 9",
    "-tp 8 -pp 2 -asc 2 --nnodes 2 --node-rank 1 --headless --distributed-executor-backend ray",
    "--swap-space 16 --disable-log-requests --task generate --limit-mm-per-prompt image=2 -O3",
    """--rope-scaling '{"factor": 4}' --guided-decoding-backend xgrammar --cuda-graph-sizes 64""",
    """-cc '{"level": 3, "full_cuda_graph": true, "pass_config": {"enable_fusion": true}}'""",
]


class Parser:
    def __init__(self, process):
        self._process = process
        self.options = json.loads(process.stdout.readline())

    def __call__(self, words):
        print(json.dumps(words), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@pytest.fixture(scope="module")
def parser():
    command = [Path(vllm_path()).resolve().with_name("python"), "-P", vllm_parser.__file__, "serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        yield Parser(process)


def from_file(folder, line):
    (folder / "w.yaml").write_text(f"models:\n- source: a/b\n  engine_args:\n    {line}\n")
    return load_config(folder / "w.yaml").models[0].flags


def test_we_know_its_options(parser):
    kinds = {name: option["kind"] for name, option in parser.options.items()}
    assert kinds.items() <= known_options().items(), "see vllm_options.txt for how to renew it"
    short = {one: name for name, option in parser.options.items() for one in option["short"]}
    assert short.items() <= SHORT.items()


def test_every_option_in_every_form(parser, tmp_path):
    wrong, never_taken = [], []
    for name, option in parser.options.items():
        if objection(name) or option_name(name) == "gpu_memory_utilization":
            continue
        forms = FORMS[option["kind"]]
        if name == "prefill_context_parallel_size":  # which we check ourselves
            forms = {"8": "F 8"}
        choices = option["choices"] or option["metavar"].strip("[]{}").replace("'", "").split(",")
        forms = forms | {str(one).strip(): f"F {one}" for one in choices[:3] if str(one).strip()}
        taken = 0
        for value, typed in forms.items():
            words = {"F": flag_of(name), "NO": flag_of(f"no_{name}"), "F=-x": f"{flag_of(name)}=-x"}
            meant = parser(["serve", *(words.get(word, word) for word in shlex.split(typed))])
            if "error" not in meant:
                taken += 1
                if parser(["serve", *from_file(tmp_path, f"{name}: {value}")]) != meant:
                    wrong.append(f"{name}: {value}")
        never_taken += [name] * (not taken)
    assert not wrong, "\n".join(wrong)
    assert all(parser.options[name]["kind"] == "json" for name in never_taken), never_taken


@pytest.mark.parametrize("line", SPECIAL)
def test_the_forms_of_single_options(parser, line, tmp_path):
    meant = parser(["serve", *shlex.split(SPECIAL[line])])
    assert "error" not in meant and parser(["serve", *from_file(tmp_path, line)]) == meant


@pytest.mark.parametrize("line", LINES)
def test_it_takes_the_commands_that_plan_shows(parser, line, tmp_path):
    nodes = [{"name": f"n{n}", "cpus": 64, "gpus": 8} for n in range(4)]
    (cluster := tmp_path / "cluster.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
    words = "a/b", *shlex.split(line), "--cluster", cluster, "--json"
    done = warmgate("plan", *words, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0 and "hunter2" not in done.output, done.output
    [replica] = json.loads(done.stdout)["replicas"]
    for part in replica["parts"]:
        found = parser(part["command"][1:])
        assert "error" not in found and not {"headless", "api_server_count"} <= found.keys()


def test_options_with_a_secret_mean_the_same_from_their_file(parser, tmp_path, monkeypatch):
    monkeypatch.setenv("S", "a_b.c=d")
    line = '{otlp_traces_endpoint: "-${S}", middleware: ["${S}", "x${S}"], seed: 3, '
    line += 'hf_overrides: {a: "${S}"}, '
    line += 'allowed_media_domains: [a, "${S}"], override_generation_config.a: "${S}"}'
    command = ["serve", "a/b", *from_file(tmp_path, line)]
    hidden = hide_secrets(command, load_config(tmp_path / "w.yaml").models[0], tmp_path / "s")
    meant, found = parser(command), parser(hidden)
    assert "a_b" not in str(hidden) and "error" not in meant and found == meant
