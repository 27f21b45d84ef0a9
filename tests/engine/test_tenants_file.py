"""`tenants` in the file, as people write it."""

import re

import pytest

from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.routing.protocol.secrets import key_hash
from warmgate.routing.protocol.tenants import Tenant, TenantLimits

ONE, TWO = key_hash("one"), key_hash("two")
CLEAN = f"""\
models:
  - {{name: chat, source: a/b}}
  - {{name: "3.10", source: a/c}}
tenants:
  - name: support
    keys: ["{ONE}"]
    models: [chat, "3.10"]
    priority: high
    weight: 2
    limits:
      tokens_per_day: 5000000
    private_cache: true
  - name: "007"
    keys:
      - {TWO}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (path := tmp_path / "w.yaml").write_text(text)
        return load_config(path, **options).tenants

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ('"', ""),
        ("\n", "\r\n"),
        ("_", "-"),
        (ONE, ONE.upper()),
        ("5000000", "5_000_000"),
        ("5000000", "5e6"),
        ("true", "yes"),
        (f"- {TWO}", f"- {TWO}  # Zoë's\n    limits: {{}}"),
    ],
)
def test_it_reads_the_same_however_it_is_written(load, old, new):
    limits = TenantLimits(tokens_per_day=5_000_000)
    assert load(CLEAN.replace(old, new)) == (
        Tenant("support", (ONE,), ("chat", "3.10"), "high", 2, limits, private_cache=True),
        Tenant("007", (TWO,)),
    )


@pytest.mark.parametrize(
    ("old", "new", "line", "text"),
    [
        (TWO, "sk-hunter2", 15, "only a key's hash"),
        (TWO, TWO.removeprefix("sha256:"), 15, "write `sha256:` before it"),
        (TWO, TWO[:-1], 15, "64 hex digits"),
        (TWO, "sha256:hunter2", 15, "64 hex digits"),
        (TWO, key_hash(""), 15, "an empty key"),
        (TWO, ONE.upper(), 15, "repeated from line 6"),
        (f'["{ONE}"]', "hunter2", 6, "write a list"),
        (f'    keys: ["{ONE}"]\n', "", 5, "`keys` is missing"),
        ('"007"', "support", 13, "repeated from line 5"),
        ('"007"', '" "', 13, "write a name"),
        ("[chat,", "[chta,", 7, "Did you mean `chat`?"),
        ('[chat, "3.10"]', "# [chat]", 7, "For all models, delete this line"),
        ("high", "urgent", 8, "`high`, `low` or `normal`"),
        ("weight: 2", "weight: 0", 9, "a number from 0.001"),
        ("weight: 2", "weight: .nan", 9, "a number from 0.001"),
        ("tokens_per_day", "tokens_per_days", 11, "Did you mean `tokens_per_day`?"),
        ("5000000", "0", 11, "a whole number from 1"),
        ("5000000", "5M", 11, "a whole number from 1"),
        ("5000000", "5,000,000", 11, "without separators"),
        ("true", "maybe", 12, "true or false"),
    ],
)
def test_a_mistake_names_its_line_and_shows_no_key(load, old, new, line, text):
    with pytest.raises(FileError, match=rf"w\.yaml:{line}: tenants.*{re.escape(text)}") as error:
        load(CLEAN.replace(old, new))
    assert "hunter2" not in str(error.value)


def test_a_proxy_takes_any_models_name_since_only_its_upstreams_know_them(load):
    [support, _] = load(CLEAN[CLEAN.index("tenants:") :], with_models=False)
    assert support.may_use("chat") and not support.may_use("other")
