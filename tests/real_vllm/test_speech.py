import subprocess

import openai
import pytest

from tests.support.tenants import entry
from tests.support.waiting import require_program

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]


def test_an_audio_upload_answers_as_it_does_directly(launch):
    require_program("espeak-ng")
    sound = launch.folder / "a.wav"
    subprocess.run(["espeak-ng", "-w", sound, "hello world"], check=True)
    file = launch.file({"name": "speech", "source": "openai/whisper-tiny"}, tenants=[entry("a")])
    served = launch.serve("-c", file).ready(400)
    through, straight = (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key)
        .audio.transcriptions.create(model="speech", file=sound, language="en")
        .text
        for url, key in ((served.url, "sk-a"), (served.replicas()[0]["url"], served.token))
    )
    assert through == straight and "hello" in through.lower()
