import pytest

pytestmark = pytest.mark.vllm


@pytest.mark.thorough
def test_a_flag_that_vllm_rejects(launch, chat_model):
    failing = launch.serve(chat_model, "--", "--max-modle-len", "9")
    assert failing.process.wait(200) == 1
    assert "unrecognized arguments: --max-modle-len" in failing.output
    assert "Traceback" not in failing.output


@pytest.mark.thorough
def test_a_setting_that_the_model_rules_out(launch, chat_model):
    failing = launch.serve(chat_model, "--", "--max-model-len", "9000")
    assert failing.process.wait(200) == 1
    assert "max_position_embeddings" in failing.output and "Traceback" not in failing.output


def test_an_unknown_model(launch, chat_model):
    failing = launch.serve(chat_model[:-1])
    assert failing.process.wait(200) == 1
    assert f"Did you mean {chat_model}?" in failing.output and "Traceback" not in failing.output
