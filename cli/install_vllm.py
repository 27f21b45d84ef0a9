"""warmgate install-vllm"""

import argparse
import functools
from pathlib import Path

from ..engine.install_vllm import InstallError, install
from ..engine.paths import vllm_environment
from .failure import Failure


def run(args: argparse.Namespace) -> None:
    has_nvidia = any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg"))
    device, folder = args.device or ("gpu" if has_nvidia else "cpu"), vllm_environment()
    try:
        is_new = install(folder, device, functools.partial(print, flush=True))
    except InstallError as error:
        raise Failure(error) from None
    except OSError as error:
        raise Failure(f"Cannot install in {folder}: {error.strerror}. Set XDG_DATA_HOME.") from None
    print(f"vLLM for the {device.upper()} is {'now' if is_new else 'already'} in {folder}.")
