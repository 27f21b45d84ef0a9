import contextlib
import os
import shutil

import pytest

from tests.support.installed import copy_of_source, installed, wheel
from tests.support.models import CHAT_MODEL, vllm_path
from tests.support.official_vllm import CPU_BUILD, data_home
from tests.support.processes import Launcher


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """As on a new machine: from a wheel, away from the checkout, and with an empty model cache."""
    vllm_path()
    folder = tmp_path_factory.mktemp("two-replicas")
    source = copy_of_source(folder)
    program = installed(wheel(source, folder), folder / "env")
    shutil.rmtree(source)
    # The README's first example gets this build on a CPU, so it stays under test too.
    home = data_home(os.environ.get("TEST_VLLM", CPU_BUILD))
    env = {"HF_HUB_CACHE": str(folder / "hub"), "XDG_DATA_HOME": str(home)}
    options = {"env": env, "program": program, "cwd": folder}
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--structured-outputs-config", '{"backend":"xgrammar","disable_any_whitespace":true}']
    with contextlib.closing(Launcher(folder)) as launcher:
        yield launcher.serve(CHAT_MODEL, "--replicas", 2, "--", *flags, **options).ready(500)
    shutil.rmtree(folder / "hub")
    shutil.rmtree(folder / "env")
