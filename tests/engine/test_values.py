"""Values as people type them reach vLLM as they were meant, or the file is refused."""

import json

import msgspec
import pytest

from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.placing.cluster import load_cluster

MODEL = "models:\n  - source: a/b\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "w.yaml").write_text(text)
        return load_config(path)

    return load


def in_block(*lines):
    return MODEL + "    engine_args:\n" + "".join(f"      {line}\n" for line in lines)


@pytest.mark.parametrize(
    "typed",
    "0b10110 0123 -012 1.10 1e6 1234e56 1:30 2024-08-26 2024_08_26 1_0 = 8k None a#b $HOME".split(),
)
def test_a_flags_value_stays_as_typed(load, typed):
    assert load(in_block(f"a: {typed}")).models[0].options == {"a": typed}


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("a: 32_768", "--a 32768"),
        ("a: 0x10", "--a 16"),
        ('a: "32,768"', "--a 32,768"),
        ("a: [1,2,4]", "--a 1 2 4"),
        ("a: 0,2", "--a 0,2"),
        ("a: [128,256]", "--a 128 256"),
        ("a: [010, 1.10, 1:30, 0b11]", "--a 010 1.10 1:30 0b11"),
        ("revision: no", "--revision no"),
        ("tokenizer_revision: 1_000", "--tokenizer-revision 1_000"),
        ("enforce_eager: on", "--enforce-eager"),
        ('enforce_eager: "True"', "--enforce-eager"),
        ('enable_lora: "false"', "--no-enable-lora"),
        ("enforce_eager: null", ""),
        ("quantization:", ""),
        ("a: !!float 1", "--a 1.0"),
        ('a: "\\ud83d\\ude00"', "--a \U0001f600"),
        ("a: some words\n        on two lines", "--a some words on two lines"),
    ],
)
def test_an_option_is_read_as_meant(load, line, flags):
    assert " ".join(load(in_block(line)).models[0].flags) == flags


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a: 1e6", 1e6),
        ("a: 1.5E6", 1.5e6),
        ("a: [1e6, 1e-6]", [1e6, 1e-6]),
        ('a: "1e6"', "1e6"),
        ("a: !!str 1e6", "1e6"),
        ("a: 1_000", 1000),
        ("a: 0.10", 0.1),
        ("a: 16:9", "16:9"),
        ("a: 0b10110", "0b10110"),
        ("a: 2024-08-26", "2024-08-26"),
        ("a: null", None),
        ("enable_thinking: no", False),
        ("language: no", "no"),
        ("revision: 1234567", "1234567"),
        ("transformers_version: 4.10", "4.10"),
    ],
)
def test_a_value_inside_json(load, typed, meant):
    flags = load(in_block(f"hf_overrides: {{{typed}}}")).models[0].flags
    [value] = json.loads(flags[1]).values()
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("queue_requests: 010", 10),
        ("queue_requests: 08", 8),
        ("body_bytes: 1e6", 10**6),
        ("body_bytes: 1_000", 1000),
        ("queue_seconds: 1:30", 90),
        ("queue_seconds: 1.500", 1.5),
    ],
)
def test_a_number_of_ours(load, typed, meant):
    limits = load(f"{MODEL}gateway: {{limits: {{{typed}}}}}").gateway.limits
    assert getattr(limits, typed.partition(":")[0]) == meant


@pytest.mark.parametrize(
    ("text", "line", "way_out"),
    [
        (MODEL + "    engine_args: {max_model_len:8000}", 3, "space after the colon"),
        (MODEL + "    engine_args: {enforce_eager}", 3, "key: value"),
        (MODEL + "    engine_args: {a: b,c}", 3, "in quotes"),
        (MODEL + "    engine_args: {max_model_len: 32,768}", 3, "32768"),
        (MODEL + "    replicas: {max: 1,000}", 3, "32768"),
        (f"```yaml\n{MODEL}```", 1, "Markdown"),
        (MODEL + "    env: {A=1}", 3, "key: value"),
        (MODEL + "    env:\n      A: b\n      C:", 5, '""'),
        (MODEL + "    env: {A=1: b}", 3, "NAME: value"),
        (MODEL + "    env:\n      A: !secret b", 4, "${NAME}"),
        (MODEL + '    env: {A: "a\\0b"}', 3, "NUL"),
        (MODEL + "    replicas: 1:3", 3, "whole number"),
        (MODEL + "    max_requests: 1.000", 3, "without separators"),
        (MODEL + "    max_requests: 1 000", 3, "without separators"),
        (MODEL + "    gpu: 0,5", 3, "0.5"),
        (MODEL + "    name: \u201cchat\u201d", 3, "straight"),
        (MODEL + "    name: chat\u200b", 3, "invisible"),
        (MODEL + "    name: chat,", 3, "comma"),
        (MODEL + "    name: chat\n      replicas:2", 3, "space after the colon"),
        (MODEL + "    replicas:2\n    name: chat", 3, "space after the colon"),
        (MODEL + "gateway:\n  port:9000", 3, "space after each colon"),
        (MODEL + "gateway: {access_log: false}", 3, "nothing for no log"),
        (in_block("a:1", "b: 2"), 4, "space after the colon"),
        (in_block("a: 32,768"), 4, "32768"),
        (in_block("a: 8000,"), 4, "without commas"),
        (in_block("a: [1,024]"), 4, "32768"),
        (in_block("a: .inf"), 4, "finite"),
        (in_block("a: {b: 010}"), 4, "zeros in front"),
        (in_block("a: {b:1e6}"), 4, "space after the colon"),
        (in_block("a: {\u201cb\u201d: 1}"), 4, "straight"),
        (in_block("a:", "  b: 1", "  b: 2"), 6, "repeated from line 5"),
        (in_block("a: half", "  --enforce-eager"), 4, "key: value"),
        (in_block("\u2013max-model-len: 1"), 4, "long dash"),
        (in_block("--trust-remote-code:"), 4, "`true`"),
        (in_block("enforce_eager:"), 4, "`true`"),
        (in_block("max-model-len=8000:"), 4, "after the colon"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line_and_the_way_out(load, text, line, way_out):
    with pytest.raises(FileError) as raised:
        load(text + "\n")
    assert f"w.yaml:{line}: " in str(raised.value) and way_out in str(raised.value)


def test_a_spec_equals_what_the_first_release_stored_for_it(load):
    [model] = load(in_block("a: 8000", "b: -1", "c: 1e-3", "d: [1, 0.50]", "e: {f: 07}")).models
    stored = b"""{"source": "a/b", "name": "a/b",
        "engine_args": {"a": "8000", "b": -1, "c": 0.001, "d": [1, 0.5], "e": {"f": 7}}}"""
    assert model.runs_like(msgspec.json.decode(stored, type=ModelSpec))


def test_a_cluster_file_has_the_same_rules(tmp_path):
    (path := tmp_path / "c.yaml").write_text("nodes: [{name: 010, cpus: 010}]")
    assert [(state.node.name, state.node.cpus) for state in load_cluster(path)] == [("010", 10)]
    path.write_text("nodes: [{name: a, cpus: 1, gpus:8}]")
    with pytest.raises(FileError, match="space after the colon"):
        load_cluster(path)


def test_anchors_and_any_letter_case(tmp_path):
    key = "sha256:" + "0" * 64
    (file := tmp_path / "f.yaml").write_text(
        "x-usual: &usual {engine: SIM, replicas: 2}\nmodels:\n  - {<<: *usual, source: m}\n"
        f"routing: {{policy: Prefix}}\ntenants:\n  - {{name: a, keys: ['{key}'], priority: High}}\n"
    )
    config = load_config(file)
    assert (config.models[0].engine, config.models[0].replicas) == ("sim", 2)
    assert config.tenants[0].priority == "high"


def test_the_order_of_keys_makes_no_other_version():
    options = {"dtype": "half", "hf_overrides": {"a": 1, "b": 2}}
    turned = {"hf_overrides": {"b": 2, "a": 1}, "dtype": "half"}
    one, other = (ModelSpec("m", engine_args=each) for each in (options, turned))
    assert (one.version, one.weights) == (other.version, other.weights)
