"""Which vLLM users get, and what is said of any other."""

import tomllib
from pathlib import Path

import pytest

from tests.support.controlled import Controlled, model
from tests.support.virtual_time import in_virtual_time
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.vllm.versions import (
    CPU_VERSION,
    GPU_VERSION,
    NIXL_VERSION,
    untested_warning,
    version_problem,
)


def test_the_extra_installs_the_tested_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = [f"vllm[audio]=={GPU_VERSION}", f"nixl=={NIXL_VERSION}"]
    assert project["optional-dependencies"]["vllm"] == wanted


@pytest.mark.parametrize("version", ["", f"{CPU_VERSION}+cpu", "0.35.1rc1+cu129", GPU_VERSION])
def test_the_tested_range_and_a_wrapper_get_no_warning(version):
    assert not untested_warning(version)


@pytest.mark.parametrize("version", ["0.4.0", "0.31.9", "0.100.0", "1.33.0", "dev"])
def test_any_other_gets_one_that_names_the_range(version):
    assert f"{CPU_VERSION} to {GPU_VERSION}" in untested_warning(version)


@in_virtual_time
async def test_status_shows_it_once_and_the_model_is_served():
    world = await Controlled(1, 1).serve(model(engine="vllm", source="a/b"))
    world.workers[0].vllm = world.workers[1].vllm = "9.0.0"
    await world.run_for(3)
    assert sum("9.0.0 is outside" in text for text in world.status().warnings) == 1
    assert world.serving()


def test_adapters_of_an_image_encoder_need_a_vllm_that_tells_their_versions_apart():
    options = {"enable_tower_connector_lora": True}
    spec = ModelSpec("a/b", adapters={"x": "/x"}, engine_args=options)
    assert "0.35 or later" in version_problem("0.32.0+cpu", spec)
    assert not version_problem("0.35.0", spec)
    assert not version_problem("0.32.0+cpu", ModelSpec("a/b", adapters={"x": "/x"}))
