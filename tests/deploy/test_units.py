"""The systemd units."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from ray.scripts.scripts import start as ray_start

from tests.support.processes import BIN
from tests.support.waiting import require_program
from warmgate.cli.arguments import parse

FOLDER = Path(__file__).parents[2] / "deploy/systemd"
UNITS = [f"warmgate-{name}.service" for name in ("head", "worker", "controller", "gateway")]
INSTALLED = "/opt/warmgate/.venv/bin"


def test_systemd_accepts_them(tmp_path):
    require_program("systemd-analyze")
    for name in UNITS:
        (tmp_path / name).write_text((FOLDER / name).read_text().replace(INSTALLED, str(BIN)))
    command = ["systemd-analyze", "verify", *(tmp_path / name for name in UNITS)]
    done = subprocess.run(command, capture_output=True, text=True)
    # A misspelt key is only a warning. Those about the machine's own units are not ours.
    assert [line for line in done.stderr.splitlines() if "warmgate" in line] == []
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", UNITS)
def test_their_commands_parse_with_the_shipped_environment(name):
    settings = dict(re.findall(r"^(\w+)=(.*)", (FOLDER / "warmgate.env").read_text(), re.M))
    text = (FOLDER / name).read_text().replace("\\\n", " ")
    commands = re.findall(rf"{INSTALLED}/(\w+) ([^'\n]*)", text)
    assert commands
    for program, line in commands:
        words = shlex.split(re.sub(r"\$\{?(\w+)\}?", lambda found: settings[found[1]], line))
        if program == "ray":
            assert words[0] == "start"
            assert ray_start.make_context("start", words[1:]).params["block"]
        else:
            parse(words)
