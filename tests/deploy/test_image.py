"""What can be checked of the images without building them."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.gateways import CHAT, chat
from tests.support.processes import http
from tests.support.waiting import free_port, require_program, wait_for
from warmgate.engine.decisions.vllm.versions import GPU_VERSION

ROOT = Path(__file__).parents[2]
# Runs warmgate as if the modules named in its first argument were not installed.
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from warmgate.cli.main import main
main()
"""


def locked(name):
    """Each package's version and hashes."""
    text = (ROOT / name).read_text().replace("\\\n", "")
    entries = re.findall(r"^([\w-]+)==(\S+)(.*)", text, re.M)
    return {name: (version, re.findall(r"sha256:\w+", rest)) for name, version, rest in entries}


def test_hadolint_accepts_the_dockerfile():
    require_program("hadolint")
    done = subprocess.run(["hadolint", ROOT / "Dockerfile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_images_lock_files_are_in_step():
    gateway = locked("requirements-gateway.lock")
    assert gateway.items() <= locked("requirements.lock").items(), "run scripts/lock"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    assert needed - gateway.keys() == {"ray", "huggingface-hub"}, "run scripts/lock"
    assert locked("requirements-vllm-gpu.lock")["vllm"][0] == GPU_VERSION, "run scripts/lock"


@pytest.mark.slow
def test_the_gateways_lock_file_is_enough(launch, dead_port):
    installed = {*locked("requirements-gateway.lock"), "warmgate"}
    absent = [
        module
        for module, packages in importlib.metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, packages))
    ]
    assert "ray" in absent

    def start(*words):
        command = sys.executable, "-P", "-c", WITHOUT, " ".join(absent), *words
        return launch.start(*command, env={"WARMGATE_CLUSTER_TOKEN": "token"})

    port, nobody = free_port(), f"http://127.0.0.1:{dead_port}"
    settings = launch.folder / "gateway.yaml"
    settings.write_text("routing: {policy: prefix}")
    proxy = start("proxy", "--upstream", launch.sim().url, "--port", port, "-c", settings)
    proxy.wait_for_output(" serves ")
    assert http(f"http://127.0.0.1:{port}{CHAT}", chat())[0] == 200

    gateway = start("gateway", "--controller", nobody, "--port", port := free_port())
    gateway.wait_for_output("Listening")
    wait_for(lambda: http(f"http://127.0.0.1:{port}/livez")[0] == 200, 20, lambda: gateway.output)

    for words in (["status"], ["drain", "node", "--leaving"]):
        start(*words, "--controller", nobody).wait_for_output("No controller answers")
