"""The small models that real vLLM is tested with."""

import functools
import os

import huggingface_hub
import pytest

from tests.support.waiting import require
from warmgate.engine.node.find_vllm import find_vllm

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"


@functools.cache
def downloaded(name):
    """For tests that then run with no way to the hub."""
    vllm_path()
    huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return name


def vllm_path():
    found = find_vllm(None, os.environ)
    require(found.path, "needs vLLM: run `warmgate install-vllm`")
    return found.path


@pytest.fixture(scope="session")
def chat_model():
    return downloaded(CHAT_MODEL)
