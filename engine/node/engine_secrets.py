"""Keeps secrets off an engine's command line, and out of its environment where it needs none."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import yaml

from ..config.engine_args import group_flags, split_group
from ..config.spec import ModelSpec

# What an engine, or a library under it, reads by its own name.
_READ_BY_ENGINES = re.compile(
    r"(HOME|PATH|USER|LANG|TMPDIR|TZ)$|(?i:.*_PROXY)$"
    r"|(HF|HUGGING|HUGGINGFACE|MODELSCOPE|AWS|AZURE|GOOGLE|S3|RUNAI|OTEL|VLLM|CUDA|NCCL|NVIDIA|TORCH"
    r"|PYTORCH|TRITON|UCX|OMP|LD|LC|XDG|SSL)_|PYTHON"
)
_OURS = re.compile(r"WARMGATE_(API|UPSTREAM)_KEYS|VLLM_API_KEY$|RAY_AUTH_")
_SOUNDS_SECRET = re.compile(r"PASSW|SECRET|CREDENTIAL|(^|_)(TOKEN|(API)?KEYS?|PASS)($|_)", re.I)


def inheritable(environment: Mapping[str, str], of_the_file: Collection[str]) -> dict[str, str]:
    """An engine may run a model's own code. What else it needs, the model's `env` names."""

    def is_withheld(name: str) -> bool:
        may_be_secret = name in of_the_file or _SOUNDS_SECRET.search(name)
        return bool(_OURS.match(name) or (may_be_secret and not _READ_BY_ENGINES.match(name)))

    return {name: value for name, value in environment.items() if not is_withheld(name)}


def hide_secrets(command: Sequence[str], spec: ModelSpec, scratch: Path) -> list[str]:
    """Moves the flags that a variable went into to a file, since `ps` shows a command to all."""
    if not spec.may_hold_secrets:
        return list(command)
    public = group_flags(spec.flags_with({}))
    secret = [split_group(g)[1] for g in group_flags(spec.flags) if g not in public]
    start = command.index("serve") + 2
    kept, options = list(command[:start]), dict[str, object]()
    for group in group_flags(command[start:]):
        flag, values = split_group(group)
        if not values or values not in secret:
            kept += group
        elif len(values) == 1:  # so that a flag can be repeated, and a value can begin with a dash
            options[f"{flag.lstrip('-')}={values[0]}"] = True
        else:
            options[flag.lstrip("-")] = values
    if not options:
        return kept
    scratch.mkdir(mode=0o700)
    (file := scratch / "options.yaml").write_text(yaml.safe_dump(options, sort_keys=False))
    return [*kept, "--config", str(file)]
