"""What a node knows of each kind of engine: its command, its environment and its readiness."""

import sys
from collections.abc import Mapping

from ..config.spec import ModelSpec
from ..decisions.models.facts import ModelFacts
from ..decisions.vllm.cpu_defaults import cpu_environment, cpu_options
from .find_vllm import Vllm
from .guard.warmgate_privacy import middleware as privacy
from .guard.warmgate_replay import middleware as replay


class EngineKind:
    """The simulated engine. It takes the flags of `vllm serve`, and needs nothing on a node."""

    # Once it is ready, these routes say what our code inside it could not set up.
    report_paths: tuple[str, ...] = ()

    def program(self, vllm: Vllm) -> list[str]:
        return [sys.executable, "-P", "-m", "warmgate.engine.sim"]

    def is_on_cpu(self, gpu: float, vllm: Vllm) -> bool:
        return False

    def options(
        self, spec: ModelSpec, facts: ModelFacts, on_cpu: bool, environment: Mapping[str, str]
    ) -> dict[str, object]:
        """Those that it gets unless the model has them."""
        return {}

    def environment(self, spec: ModelSpec, on_cpu: bool, threads: int) -> dict[str, str]:
        """What it gets unless the node or the model says otherwise."""
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # So nvidia-smi and Ray count the cards.


class VllmKind(EngineKind):
    report_paths = (replay.REPORT_PATH, privacy.REPORT_PATH)

    def program(self, vllm: Vllm) -> list[str]:
        return [vllm.path]

    def is_on_cpu(self, gpu: float, vllm: Vllm) -> bool:
        return not gpu or vllm.is_cpu_build

    def options(
        self, spec: ModelSpec, facts: ModelFacts, on_cpu: bool, environment: Mapping[str, str]
    ) -> dict[str, object]:
        options = (
            cpu_options(spec, facts, {**environment, **spec.env_on(environment)}) if on_cpu else {}
        )
        if "allowed_media_domains" not in spec.options:
            options["allowed_media_domains"] = privacy.NO_DOMAIN
        return options

    def environment(self, spec: ModelSpec, on_cpu: bool, threads: int) -> dict[str, str]:
        return (
            cpu_environment(spec, threads) if on_cpu else super().environment(spec, False, threads)
        )


KINDS = {"sim": EngineKind(), "vllm": VllmKind()}
