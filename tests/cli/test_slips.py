"""What a new user is told after a likely slip."""

from tests.support.processes import warmgate


def plan(tmp_path, model):
    (file := tmp_path / "file.yaml").write_text(f"models: [{{source: m, engine: sim, {model}}}]")
    (cluster := tmp_path / "cluster.yaml").write_text("nodes: [{name: a, cpus: 4}]")
    return warmgate("plan", "-c", file, "--cluster", cluster)


def test_a_recipe_that_is_pasted_whole():
    done = warmgate("plan", "vllm", "serve", "org/model", "-tp", "2")
    assert (
        done.returncode == 2 and "leave out `vllm serve`, and write `warmgate plan`" in done.stderr
    )


def test_an_adapters_folder_that_is_not_here(tmp_path):
    (tmp_path / "here").mkdir()
    done = plan(tmp_path, "adapters: {a: ./here, b: ./typo, c: org/name}")
    assert done.returncode == 0 and done.stdout.count("has no folder") == 1
    assert f"{tmp_path}/typo, for the adapter b" in done.stdout


def test_a_gpu_where_there_is_none(tmp_path):
    assert "or set `gpu: 0` to run it on CPUs" in plan(tmp_path, "gpu: 1").stdout
