"""warmgate as users install it: in an empty environment, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def copy_of_source(folder):
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "build")
    return shutil.copytree(ROOT, folder / "source", ignore=left_out)


def wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def installed(what, folder):
    """The command, in a new environment in that folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", what)
    return folder / "bin/warmgate"
