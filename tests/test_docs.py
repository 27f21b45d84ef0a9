"""The manual's examples load, and what it names exists."""

import contextlib
import io
import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.chart import Helm
from warmgate.cli.arguments import parse
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.schema import schema
from warmgate.engine.config.variables import names_in
from warmgate.engine.config.vllm_options import kind_of
from warmgate.engine.control.metrics import ControllerMetrics
from warmgate.engine.decisions.placing.cluster import load_cluster

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text() for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
SCHEMA = json.loads(json.dumps(schema()))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)


def blocks(text, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.S | re.M)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)


def section(page, heading):
    return re.split(r"^#+ ", PAGES[ROOT / page].split(f"# {heading}\n")[1], flags=re.M)[0]


def first_column(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.M)
    return {name for cell in cells for name in re.findall(r"`([\w.]+)`", cell)}


EXAMPLES = [
    pytest.param(block, id=f"{path.stem}-{number}")
    for path, text in PAGES.items()
    for number, block in enumerate(blocks(text, "yaml"))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_yaml_example_loads(example, tmp_path, monkeypatch):
    for name in names_in(example):
        monkeypatch.setenv(name, "a-value")
    hashes = (f"sha256:{number:064}" for number in range(1, 99))
    (file := tmp_path / "example.yaml").write_text(
        re.sub("sha256:…", lambda _: next(hashes), example)
    )
    document = yaml.safe_load(file.read_text())
    if "nodes" in document:
        assert load_cluster(file)
    elif "workers" in document:
        assert Helm(tmp_path).render({"config": {"models": [{"source": "m"}]}} | document)
    else:
        load_config(file, with_models="models" in document)
        jsonschema.validate(document, SCHEMA)


@pytest.mark.parametrize(
    "name", ["warmgate.schema.json", "deploy/helm/warmgate/warmgate.schema.json"]
)
def test_the_published_schema_is_the_codes(name):
    published = json.loads((ROOT / name).read_text())
    assert published == SCHEMA, f"python -m warmgate.engine.config.schema > {name}"


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_the_schema_takes_the_example_files(file):
    jsonschema.validate(yaml.safe_load(file.read_text()), SCHEMA)


@pytest.mark.parametrize(
    "model", [{"replica": 2}, {"replicas": "two"}, {"replicas": {"min": 0}}, {"_flags": []}]
)
def test_the_schema_finds_mistakes(model):
    jsonschema.validate({"models": [{"source": "m", "replicas": "${COUNT}"}]}, SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"models": [{"source": "m", **model}]}, SCHEMA)


@pytest.mark.parametrize(
    ("kind", "page", "heading"),
    [
        ("ModelSpec", "configuration", "models"),
        ("RouteEntry", "configuration", "routes"),
        ("GatewaySettings", "configuration", "gateway"),
        ("Limits", "configuration", "gateway.limits"),
        ("RoutingSettings", "configuration", "routing"),
        ("PortRange", "configuration", "engine_ports"),
        ("Scaling", "changing", "Autoscaling"),
        ("Tenant", "tenants", "A tenant's settings"),
        ("TenantLimits", "tenants", "Limits"),
    ],
)
def test_a_table_of_keys_has_those_of_the_file(kind, page, heading):
    assert first_column(section(f"docs/{page}.md", heading)) == {
        *SCHEMA["$defs"][kind]["properties"]
    }


async def test_the_tables_of_metrics_have_those_of_the_code(rig):
    headings = "A gateway's metrics", "The controller's metrics"
    tables = (section("docs/monitoring.md", one).split("| `outcome` |")[0] for one in headings)
    named = {name.removesuffix("_total") for table in tables for name in first_column(table)}
    gateway = await rig.gateway(await rig.upstream(), keep_days=1)
    registries = gateway.inner.metrics.registry, ControllerMetrics().registry
    families = [family.name for registry in registries for family in registry.collect()]
    made = {name.removeprefix("warmgate_") for name in families if name.startswith("warmgate_")}
    assert named == made
    elsewhere = re.findall(r"`warmgate_(\w+?)(?:_total)?`", "".join(PAGES.values()))
    assert set(elsewhere) - {"replay"} <= made


@each_page
def test_its_commands_parse(page):
    text = "\n".join(blocks(PAGES[page], "sh", "console")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ |\w+=\S+ )*warmgate ([^#>|&\n]*)", text, re.M):
        unknown = parse(shlex.split(line)).engine_flags
        assert all(kind_of(word.split("=")[0]) for word in unknown if word.startswith("--")), line


@each_page
def test_the_flags_that_it_names_exist(page):
    usages = re.findall(r"^warmgate (\w[\w-]*) (.*)", "".join(blocks(PAGES[page], "")), re.M)
    for command, rest in usages + re.findall(
        r"`warmgate ([a-z-]+) ([^`]*--[^`]*)`", prose(PAGES[page])
    ):
        with contextlib.redirect_stdout(io.StringIO()) as help, pytest.raises(SystemExit) as end:
            parse([command, "--help"])
        assert not end.value.code, command
        for flag in re.findall(r"--[a-z][\w-]*", rest):
            assert re.search(rf"{flag}\b", help.getvalue()), f"{command} {flag}"


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", prose(PAGES.get(path, "")), re.M)
        anchors = {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
