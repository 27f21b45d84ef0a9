from pathlib import Path

import pytest
from msgspec.structs import replace

from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError

CLEAN = """\
gateway: {port: 9000}
models:
  - name: chât
    source: org/model
    max_requests: 8
    engine_args:
      max_model_len: 8000
"""
MODEL = "models:\n  - source: a/b\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "w.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(path)

    return load


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("max_model_len", "--max-model-len"),
        CLEAN.replace("9000", '"9000"'),
        CLEAN.replace(" ", "\xa0"),
        f"---\n{CLEAN}    env:\n\n",
    ],
    ids=range(12),
)
def test_a_file_reads_the_same_however_it_was_saved(load, variant):
    config = load(variant)
    assert config == load(CLEAN)
    assert (config.models[0].name, config.models[0].flags) == ("chât", ["--max-model-len", "8000"])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (MODEL + "    replica: 2\n", 3, ["models[0].replica", "`replicas`"]),
        (MODEL + "    max_model_len: 2\n", 3, ["under `engine_args`"]),
        (MODEL + "gatway: {}\n", 3, ["`gateway`"]),
        (MODEL + "gateway:\n  limits:\n    body_byte: 1\n", 5, ["`body_bytes`"]),
        (MODEL + "    gpu: 1\n    gpu: 0\n", 4, ["repeated from line 3"]),
        (MODEL + "    engine_args:\n      a-b: 1\n      a_b: 2\n", 5, ["repeated"]),
        (MODEL + "  - source: a/b\n", 3, ["a/b is repeated from line 2"]),
        (MODEL + "    engine_args: {lora_modules: [a/b=/x]}\n", 3, ["adapter a/b", "Rename"]),
        (MODEL + "    replicas: many\n", 3, ["replicas", "whole number"]),
        (MODEL + "    replicas: -1\n", 3, ["from 1 up to 10000"]),
        (MODEL + "    replicas: 1.5\n", 3, ["whole number"]),
        (MODEL + "    engine: vlm\n", 3, ["engine", "`vllm`"]),
        (MODEL + "    gpu: 2\n", 3, ["tensor_parallel"]),
        (MODEL + "    gpu: .nan\n", 3, ["gpu"]),
        (MODEL + "    gpu: 0.5\n    tensor_parallel: 2\n", 3, ["gpu: 0.5", "tensor_parallel: 2"]),
        (
            MODEL + "    gpu: 0.5\n    engine_args: {gpu-memory-utilization: 0.9}\n",
            4,
            ["gpu: 0.5", "gpu_memory_utilization"],
        ),
        (MODEL + "    engine_args: {task: embed}\n", 3, ["runner: pooling"]),
        (
            MODEL + "    engine_args: {data_parallel_size: 2}\n",
            3,
            ["`data_parallel`", "`replicas`"],
        ),
        (MODEL + "    engine_args: {distributed_executor_backend: ray}\n", 3, ["places the ranks"]),
        (MODEL + "    engine_args: {pcp: many}\n", 3, ["whole number"]),
        (MODEL + "    gpu: 0.5\n    data_parallel: 2\n", 3, ["gpu: 0.5", "data_parallel: 2"]),
        (MODEL + "    engine_args: {port: 1}\n", 3, ["gateway.port"]),
        (MODEL + "    engine_args: {tensor_parallel: 2}\n", 3, ["outside `engine_args`"]),
        (MODEL + "    engine_args: {tp: 2}\n", 3, ["`tensor_parallel`"]),
        (MODEL + "    engine_args: {api_key: x}\n", 3, ["WARMGATE_API_KEYS"]),
        (MODEL + "    engine_args: [--a]\n", 3, ["mapping"]),
        (MODEL + "    env: {CUDA_VISIBLE_DEVICES: 1}\n", 3, ["Ray picks"]),
        (MODEL + "routing: {policy: prefx}\n", 3, ["Did you mean prefix"]),
        (MODEL + "routing: {policy: 'no.such:Class'}\n", 3, ["No module named"]),
        (MODEL + "\tgpu: 1\n", 3, ["tab"]),
        (MODEL + "    name: {{ template }}\n", 3, ["template"]),
        (MODEL + "    name: !!python/object:os.system x\n    gpu: !x 1\n", 4, ["YAML"]),
        (MODEL + "---\n" + MODEL, 3, ["YAML", "Delete this `---`"]),
        (MODEL + "    engine_args: {a: !!bool maybe}\n", 3, ["quotes"]),
        (MODEL + "    engine_args: {gpu_memory_utilization: 90}\n", 3, ["at most 1"]),
        (MODEL.encode() + b"    name: \xe9\n", 3, ["UTF-8"]),
        ("models:\n  - name: x\n", 2, ["`source` is missing"]),
        ("models: []\n", 1, ["at least one"]),
        ("- a\n", 1, ["mapping"]),
        ("# nothing\n", 1, ["empty"]),
    ],
)
def test_a_mistake_is_answered_with_its_line_and_a_way_out(load, text, line, words):
    with pytest.raises(FileError) as raised:
        load(text)
    assert f"w.yaml:{line}: " in str(raised.value)
    assert all(word in str(raised.value) for word in words)


def test_text_stays_as_it_was_typed(load):
    [model] = load(MODEL + "    name: 3.10\n    env: {A: on, B: 010, C_-d: 1}\n").models
    assert (model.name, model.env) == ("3.10", {"A": "on", "B": "010", "C_-d": "1"})


@pytest.mark.parametrize("value", ["a\xa0b", '"a\xa0b"', "'a\xa0b'", "|-\n\xa0       a\xa0b"])
def test_a_no_break_space_inside_a_value_stays(load, value):
    [model] = load(f"{MODEL}    engine_args:\n      chat_template:\xa0{value}\n").models
    assert model.flags == ["--chat-template", "a\xa0b"]


def test_anchors_and_merges(load):
    first, second = load(
        "models:\n  - &a {source: a/b, gpu: 1}\n  - {<<: *a, name: c, gpu: 0}\n"
    ).models
    assert (first.gpu, second.source, second.gpu) == (1, "a/b", 0)


def test_engine_args_become_flags(load):
    args = (
        "{a_b: true, c: false, d: null, e: [x, {k_k: 1}], f: {g_h: [1]}, i: -1, j.k_l: true,"
        " revision: 2024-08-26, m: 1e-3, p: 1.10, o: 0123}"
    )
    assert load(f"{MODEL}    engine_args: {args}\n").models[0].flags == [
        *("--a-b", "--no-c", "--e", "x", '{"k_k": 1}', "--f", '{"g_h": [1]}', "--i=-1"),
        *(
            "--j.k_l",
            "true",
            "--revision",
            "2024-08-26",
            "--m",
            "0.001",
            "--p",
            "1.10",
            "--o",
            "0123",
        ),
    ]


def test_a_folder_is_found_from_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    [model] = load("models: [{source: ./weights}]").models
    assert (model.name, model.source) == ("./weights", str(tmp_path / "weights"))


def test_files_that_options_name_are_found_from_the_file(load, tmp_path):
    for name in ("t.jinja", "sql", "draft", "vllm"):
        (tmp_path / name).touch()
    args = (
        "{chat_template: t.jinja, lora_modules: [a=./sql, b=org/x, {name: c, path: sql}], "
        "speculative_config: {model: draft, method: sql}, generation_config: vllm, revision: sql}"
    )
    [model] = load(f"{MODEL}    engine_args: {args}\n").models
    assert [word.replace(str(tmp_path), "") for word in model.flags] == [
        *("--chat-template", "/t.jinja", "--lora-modules", "a=/sql", "b=org/x"),
        *('{"name": "c", "path": "/sql"}', "--speculative-config"),
        *(
            '{"model": "/draft", "method": "sql"}',
            "--generation-config",
            "vllm",
            "--revision",
            "sql",
        ),
    ]
    # Where a relative name leads is no reason to restart an engine.
    assert model.runs_like(replace(model, _files={}))


def test_options_that_ask_for_what_we_do_anyway_are_no_mistake(load):
    args = "{distributed_executor_backend: mp, data_parallel_size: 1, tp: 1}"
    assert load(f"{MODEL}    engine_args: {args}\n").models[0].ranks == 1


def test_the_examples_load():
    examples = list(Path(__file__).parents[2].glob("examples/*.yaml"))
    assert examples and all(load_config(path).models for path in examples)
