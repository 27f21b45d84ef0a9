"""A wheel is installed for the tests in `real_vllm/two_replicas`."""

import shutil

import pytest

from tests.support.installed import copy_of_source, installed, run
from tests.support.waiting import require_program

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]


def test_from_a_git_url_it_serves_the_real_model(launch, chat_model):
    require_program("git")
    folder, source = launch.folder, copy_of_source(launch.folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        run(*git, *words, cwd=source)
    program = installed(f"git+file://{source}", folder / "env")
    shutil.rmtree(source)
    served = launch.serve(chat_model, program=program, cwd=folder).ready(400)
    answer = served.sdk().completions.create(
        model=chat_model, prompt="1, 2, 3,", max_tokens=2, temperature=0
    )
    assert answer.choices[0].text == " 4"
    served.close()
    shutil.rmtree(folder / "env")
