"""warmgate as users install it: in an empty environment, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import require_program, thorough

pytestmark = pytest.mark.vllm
ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("way", ["wheel", thorough("git")])
def test_it_serves_the_real_model(launch, chat_model, way):
    require_program("git")
    folder, source = launch.folder, launch.folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=folder)
        [what] = folder.glob("warmgate-*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            run(*git, *words, cwd=source)
        what = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(folder / "env/bin/pip", "install", what, cwd=folder)
    shutil.rmtree(source)
    served = launch.serve(chat_model, program=folder / "env/bin/warmgate", cwd=folder).ready(400)
    answer = served.sdk().completions.create(
        model=chat_model, prompt="1, 2, 3,", max_tokens=2, temperature=0
    )
    assert answer.choices[0].text == " 4"
    served.close()
    shutil.rmtree(folder / "env")
