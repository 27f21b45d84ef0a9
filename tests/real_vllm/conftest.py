import os

import pytest

from tests.support import official_vllm
from tests.support.models import vllm_path


@pytest.fixture(autouse=True, scope="package")
def vllm_under_test():
    """These run on the vLLM that GPU users get, unless `scripts/test --vllm` names another."""
    vllm_path()
    official_vllm.prepare()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", os.fspath(official_vllm.data_home()))
        yield
