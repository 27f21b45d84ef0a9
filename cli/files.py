"""Reading the user's files, with a mistake in them as bad usage."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..engine.config.config_file import load_config
from ..engine.config.spec import Config
from ..engine.config.typed_yaml import FileError
from .failure import BadUsage


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise BadUsage(error) from None


def read_config(path: Path, *, with_models: bool = True) -> Config:
    with file_errors():
        return load_config(path, with_models=with_models)
