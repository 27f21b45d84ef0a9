"""`warmgate check` judges a file by itself."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from warmgate.cli import check
from warmgate.cli.arguments import parse

HASH = "sha256:" + "a" * 64
ROOT = Path(__file__).parents[2]


@pytest.fixture
def checked(tmp_path, capsys, monkeypatch):
    def checked(text):
        (file := tmp_path / "f.yaml").write_text(text)
        with monkeypatch.context() as patch:
            patch.delattr(socket, "socket"), patch.delattr(subprocess, "Popen")
            status = check.run(parse(["check", "-c", str(file)]))
        out, err = capsys.readouterr()
        assert (status == 0) == (not err)
        return [int(line) for line in re.findall(r"f\.yaml:(\d+):", err)], out + err

    return checked


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_the_examples_pass(checked, file):
    lines, output = checked(file.read_text())
    assert not lines and "has no mistake" in output


def test_every_mistake_is_named_at_once(checked):
    lines, output = checked(
        f"""models:
  - source: org/a
    replicas: two
    tensor_paralel: 2
  - source: org/b
    gpu: 0.5
    tensor_parallel: 2
    engine_args:
      max_model_length: 100
      speculative_config: "{{method: ngram}}"
  - name: nameless
routes:
  - {{name: r, to: nowhere}}
tenants:
  - {{name: a, keys: [{HASH}], priorty: low}}
  - {{name: b, keys: [hunter2]}}
store: mysql://host
"""
    )
    assert lines == [3, 4, 6, 9, 10, 11, 13, 15, 16, 17] and "has 10 mistakes" in output
    assert "`max_model_len`" in output and "hunter2" not in output


def test_unset_variables_are_listed_and_are_no_mistake(checked):
    lines, output = checked(
        """models:
  - source: ${V_SOURCE}
    replicas: {min: 2, max: "${V_MOST}"}
    host_cache: ${V_SIZE}
    env: {A: "${V_NODE}"}
    engine_args: {max_model_len: "${V_LENGTH}"}
  - {name: far, source: s, url: "https://${V_HOST}/v1", key: "${V_KEY}"}
tenants:
  - {name: a, keys: ["${V_A}", "sha256:${V_B}"], priority: "${V_PRIORITY}"}
  - {name: b, keys: [{hash: "${V_C}", expires: "${V_DAY}"}]}
store: redis://:${V_PASSWORD}@host:${V_PORT}/0
"""
    )
    assert not lines and len(set(re.findall(r"\$\{V_\w+\}", output))) == 14


def test_what_stands_around_a_variable_is_still_checked(checked, monkeypatch):
    monkeypatch.setenv("V_COUNT", "many")
    text = "store: mysql://:${V_PASSWORD}@host\nmodels:\n  - source: m\n    replicas: ${V_COUNT}\n"
    assert checked(text)[0] == [1, 4]


def test_a_file_for_proxy_passes_and_doubts_are_notices(checked):
    assert not checked("gateway: {port: 9000}\n")[0]
    lines, output = checked(
        f"""models: [{{source: /nowhere, engine_args: {{of_a_plugin: 1}}}}]
tenants: [{{name: a, keys: [{{name: old, hash: "{HASH}", expires: 2020-01-01}}]}}]
"""
    )
    assert not lines and output.count("notice: ") == 3


@pytest.mark.parametrize(
    "text",
    [
        "routes: [{}]",
        "routes: [{name: r, to: [a]}]",
        "tenants: [{keys: [{}]}, 3]",
        "tenants: [{name: a, keys: [{}], limits: {cost_per_month: 1}}]\nprices: {m: {}}",
        "models: [{source: m, replicas: {}}]",
        "models: [{source: m, engine_args: 3, env: []}, {url: x}]",
        "oidc: {}\nresponses: {}\ngateway: {tls: {}}",
    ],
)
def test_a_part_that_cannot_be_read_is_a_mistake_and_no_crash(checked, text):
    assert checked(text)[0]
