"""Facts that need no server: the command line, the files, the chart and the Python names."""

import json
import re
import socket

import yaml

from tests.compatibility.subject import leaves
from tests.support.waiting import require_program

USAGES = (
    "--version",
    "no-such-command",
    "serve",
    "serve -c missing.yaml",
    "serve m --engine sim --host 0.0.0.0",
    "proxy --upstream 127.0.0.1:{taken} --port {taken}",
    "gateway --controller 127.0.0.1:{dead}",
    "status --controller 127.0.0.1:{dead}",
    "plan -c {files}/shared-gpu.yaml --cluster {files}/clusters/one-a100.yaml",
    "plan -c {files}/does-not-fit/shares-over-one.yaml --cluster {files}/clusters/one-a100.yaml",
    "plan -c {files}/shared-gpu.yaml --cluster {files}/shared-gpu.yaml",
)
LOAD = """
import json, pathlib, sys, msgspec
from warmgate.engine.config.config_file import load_config
from warmgate.engine.decisions.placing.cluster import load_cluster

def load(path):
    if path.parent.name == "clusters":
        return {"nodes": msgspec.to_builtins([state.node for state in load_cluster(path)])}
    found = msgspec.to_builtins(config := load_config(path))
    for model, spec in zip(found["models"], config.models):
        for private in [key for key in model if key.startswith("_")]:
            del model[private]
        model["flags"] = spec.flags
    return found

print(json.dumps([load(pathlib.Path(name)) for name in sys.argv[1:]]))
"""
ROUTING = """
import inspect, json
from warmgate.routing import Candidate, Policy, Request

calls = {"Request": Request, "Candidate": Candidate, "Policy.choose": Policy.choose}
print(json.dumps({
    name: [(p.name, p.default is p.empty) for p in inspect.signature(call).parameters.values()]
    for name, call in calls.items()
}))
"""


def flags(subject):
    def help_of(*command):
        return subject.run(*command, "--help", env={"COLUMNS": "500", "NO_COLOR": "1"}).stdout

    for command in re.findall(r"^    ([a-z][\w-]+)", help_of(), re.M):
        yield command
        for usage in re.findall(r"^  (-.*?)(?:  |$)", help_of(command), re.M):
            takes = "takes a value" if " " in usage.split(", ")[-1] else "stands alone"
            for flag in re.findall(r"(?<![\w-])--?[\w-]+", usage):
                yield f"{command} {flag} {takes}"
                for choice in re.findall(r"(?<=[{,])[a-z]+(?=[,}])", usage):
                    yield f"{command} {flag} takes {choice}"


def exit_statuses(subject):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        ports = {"taken": taken.getsockname()[1], "dead": dead.getsockname()[1]}
        for usage in USAGES:
            words = [w.format(files=subject.release / "files", **ports) for w in usage.split()]
            done = subject.run(*words, env={"HF_HUB_OFFLINE": "1"})
            yield f"{usage} exits with {done.returncode}"


def files(subject):
    """Every key's value once it is loaded."""
    folder = subject.release / "files"
    paths = sorted(path for path in folder.rglob("*.yaml") if path.parent.name != "helm")
    for path, loaded in zip(paths, subject.python(LOAD, *paths), strict=True):
        for key, value in leaves(loaded):
            yield f"{path.relative_to(folder)}: {key} = {json.dumps(value)}"


def helm_values(subject):
    chart = subject.checkout / "deploy/helm/warmgate"
    for key, value in leaves(yaml.safe_load((chart / "values.yaml").read_text())):
        yield f"{key} is {json.dumps(value)} by default"
    schema = json.loads((chart / "values.schema.json").read_text())

    def allowed(part, path):
        if "$ref" in part:
            part = schema["definitions"][part["$ref"].rpartition("/")[2]]
        children = part.get("properties", {})
        if isinstance(others := part.get("additionalProperties"), dict):
            children = children | {"*": others}
        for name, child in children.items():
            yield f"{path}{name} is allowed"
            yield from allowed(child, f"{path}{name}.")
        for branch in (*part.get("allOf", ()), *part.get("anyOf", ())):
            yield from allowed(branch, path)

    yield from allowed(schema, "")


def helm_examples(subject):
    require_program("helm")
    chart = subject.checkout / "deploy/helm/warmgate"
    needed = "image.repository=registry.example/warmgate,secrets.apiKeys.value=key"
    for path in sorted((subject.release / "files/helm").iterdir()):
        helm = subject.launch.start("helm", "template", "llm", chart, "-f", path, "--set", needed)
        assert helm.process.wait(60) == 0, helm.output
        for made in filter(None, yaml.safe_load_all(helm.output)):
            yield f"{path.name} makes {made['kind']} {made['metadata']['name']}"


def python_names(subject):
    for name, parameters in subject.python(ROUTING).items():
        yield f"{name} needs only {' '.join(p for p, is_needed in parameters if is_needed)}"
        for position, (parameter, _) in enumerate(parameters):
            yield f"{name} has {parameter} at {position}"
