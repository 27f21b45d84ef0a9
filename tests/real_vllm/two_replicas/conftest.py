import contextlib
import shutil

import pytest

from tests.support.models import CHAT_MODEL, vllm_path
from tests.support.processes import Launcher


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """With an empty model cache, as on a new machine."""
    vllm_path()
    launcher = Launcher(tmp_path_factory.mktemp("two-replicas"))
    env = {"HF_HUB_CACHE": str(launcher.folder / "hub")}
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--structured-outputs-config", '{"backend":"xgrammar","disable_any_whitespace":true}']
    with contextlib.closing(launcher):
        yield launcher.serve(CHAT_MODEL, "--replicas", 2, "--", *flags, env=env).ready(500)
    shutil.rmtree(env["HF_HUB_CACHE"])
