import contextlib

import pytest

from tests.support.gateways import TOKEN
from tests.support.processes import Launcher
from tests.support.thinking import ENGINE_ARGS, thinking_model


@pytest.fixture(scope="package")
def serve_with(tmp_path_factory):
    """Two engines of a model that reasons. Each module gives the rest of the file."""
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("thinking"))) as launcher:
        source, started = thinking_model(launcher.folder / "model"), []
        model = {"name": "m", "source": str(source), "replicas": 2, "engine_args": ENGINE_ARGS}

        def serve_with(policy, **sections):
            file = launcher.file(model | {"policy": policy}, **sections)
            if not started:
                started.append(launcher.serve("-c", file, env=TOKEN).ready(500))
            started[0].until_ready(2, 300)  # an earlier test may have killed one
            return started[0]

        yield serve_with
