import functools
import itertools
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from warmgate.engine.config.spec import ModelSpec, Scaling
from warmgate.engine.decisions.models.facts import Inspection, ModelFacts
from warmgate.engine.decisions.placing.cluster import WHOLE, Node, NodeState, units
from warmgate.engine.decisions.placing.demand import demand_of
from warmgate.engine.decisions.placing.placement import place
from warmgate.engine.decisions.plan import make_plan
from warmgate.engine.node.preview import planned_commands

LARGE = ModelFacts(parameters=14 * 10**9, heads=40, kv_heads=10, layers=48)  # 26 GiB of weights


def nodes(*gpus, cpus=20, **facts):
    return [NodeState.empty(Node(f"n{i}", cpus, count, **facts)) for i, count in enumerate(gpus)]


def plan(cluster, *models, facts=None):
    specs = [ModelSpec("s", **{"name": f"m{i}", **model}) for i, model in enumerate(models)]
    found = {spec.name: Inspection(facts or ModelFacts()) for spec in specs}
    return make_plan(specs, found, cluster, planned_commands, is_live=False)


def shapes(made):
    return [[(part.node, part.gpus) for part in replica.parts] for replica in made.replicas]


@pytest.mark.parametrize(
    ("gpus", "tensor", "pipeline", "expected"),
    [
        ((1, 1), 2, 1, [1, 1]),
        ((1, 1, 2), 2, 1, [2]),
        ((4, 4, 2, 2), 4, 2, [4, 4]),
        ((8, 8, 8), 4, 3, [4, 4, 4]),  # two nodes would split a tensor-parallel group
        ((8, 8), 4, 3, [6, 6]),
        ((3, 1, 1, 1), 4, 1, [1, 1, 1, 1]),
    ],
)
def test_the_fewest_nodes_with_the_same_number_of_ranks(gpus, tensor, pipeline, expected):
    made = plan(nodes(*gpus), {"tensor_parallel": tensor, "pipeline_parallel": pipeline})
    assert [part.gpus for part in made.replicas[0].parts] == expected


def test_ranks_on_cpus_span_nodes_rather_than_share_a_core():
    model = {"pipeline_parallel": 2}
    assert len(plan(nodes(0, 0), model).replicas[0].parts) == 1
    assert len(plan(nodes(0, 0), model | {"cpus": 1}).replicas[0].parts) == 2
    assert len(plan(nodes(0, 0, cpus=1), model).replicas[0].parts) == 2
    assert plan(nodes(0, cpus=1), model).fits


def test_replicas_spread_without_stranding_a_larger_model():
    assert shapes(plan(nodes(2, 2), {"replicas": 2})) == [[("n0", 1)], [("n1", 1)]]
    made = plan(nodes(2, 2), {"replicas": 2}, {"tensor_parallel": 2})
    assert made.fits and shapes(made)[2] == [("n0", 2)]


def test_room_is_kept_for_a_larger_model_that_sleeps_unless_others_need_it():
    sleeper = {"tensor_parallel": 4, "replicas": Scaling(min=0, max=1)}
    assert shapes(plan(nodes(4, 2), {"replicas": 2}, sleeper)) == [[("n1", 1)]] * 2
    assert plan(nodes(4, 2), {"replicas": 3}, sleeper).fits


def test_one_engines_ranks_get_one_kind_of_card_where_they_can():
    kinds = ["A100", "T4", "A100"]
    cluster = [NodeState.empty(Node(f"n{i}", 8, 1, accelerator=k)) for i, k in enumerate(kinds)]
    assert shapes(plan(cluster, {"tensor_parallel": 2})) == [[("n0", 1), ("n2", 1)]]
    assert plan(cluster[:2], {"tensor_parallel": 2}).fits


def test_a_packing_that_largest_first_misses():
    assert plan(nodes(2), *({"gpu": share} for share in (0.4, 0.4, 0.3, 0.3, 0.3, 0.3))).fits


def test_when_some_must_wait_every_model_gets_one_first():
    made = plan(nodes(2), {"replicas": 5}, {"gpu": 0.5})
    assert [replica.model for replica in made.replicas] == ["m0", "m1"]


def test_one_engines_ranks_get_the_same_vllm():
    cluster = [replace(s, engines={"m0": v}) for s, v in zip(nodes(1, 1, 1), "aba", strict=True)]
    assert shapes(plan(cluster, {"tensor_parallel": 2})) == [[("n0", 1), ("n2", 1)]]
    [problem] = plan(cluster[:2], {"tensor_parallel": 2}).problems
    assert "vLLM b" in problem and "add a node with 1 GPU" in problem


@pytest.mark.parametrize(
    ("cluster", "models", "words"),
    [
        (
            nodes(1, 0),
            [{"tensor_parallel": 2}],
            ["needs 2 GPUs", "has 1", "n1: reports no GPU", "add a node with 1 GPU"],
        ),
        (
            nodes(1),
            [{"gpu": 0.95, "cpus": 12}, {"gpu": 0.1, "cpus": 2}],
            ["1.05 GPUs asked", "has 1", "lower `gpu` to 0.9 for m0"],
        ),
        (nodes(2), [{"gpu": 0.6}] * 3, ["cannot span two cards", "0.4 + 0.4 left", "`gpu` to 0.4"]),
        (nodes(1), [{"cpus": 32}], ["20 of 20 CPUs free", "lower `cpus` to 20"]),
        (nodes(2), [{"replicas": 5}], ["lower `replicas` by 3"]),
        (nodes(1, accelerator="A100"), [{"accelerator": "A10"}], ["A100, not A10", "drop"]),
        (nodes(0), [{"gpu": 1}], ["has 0", "add a node with 1 GPU"]),
        (nodes(1), [{"tensor_parallel": 2, "replicas": 2}], ["add a node with 3 GPUs"]),
        (nodes(1), [{"tensor_parallel": 8, "replicas": 2}], ["2 nodes, each with 8 GPUs"]),
        (nodes(1), [{"gpu": 0.95}, {"gpu": 0.1, "replicas": 2}], ["`gpu` to 0.8 for m0"]),
        (nodes(1), [{}, {"gpu": 0.1}], ["`gpu` to 0.9 for m0"]),
        (nodes(1), [{}, {}], ["`gpu: 0.5` for both m0 and m1"]),
        (
            nodes(1),
            [{"gpu": 0.5, "cpus": 20}, {"gpu": 0.1, "cpus": 2}],
            ["2 CPUs. Nodes:", "lower `cpus` to 18 for m0"],
        ),
    ],
)
def test_what_does_not_fit_says_why_and_what_would(cluster, models, words):
    [problem] = plan(cluster, *models).problems
    assert all(word in problem for word in words), problem


@pytest.mark.parametrize(
    ("cluster", "model", "words"),
    [
        (nodes(4), {"tensor_parallel": 3}, ["40 attention heads", "1, 2, 5, 10"]),
        (nodes(1, gpu_memory_gib=80), {"gpu": 0.25}, ["26.1 GiB", "18.0", "raise `gpu` to 0.45"]),
        (nodes(4, gpu_memory_gib=16), {}, ["26.1 GiB", "`pipeline_parallel: 3`"]),
        (nodes(2, gpu_memory_gib=16), {}, ["`pipeline_parallel: 2`"]),
        (nodes(1, gpu_memory_gib=16), {}, ["add a node with 1 GPU of at least 35 GiB"]),
        (nodes(1, gpu_memory_gib=32), {"gpu": 0.5}, ["raise `gpu` to 1"]),
        (nodes(4), {"tensor_parallel": 4}, ["10 key-value heads", "1, 2, 5, 10, 20, 40"]),
        (
            nodes(1, gpu_memory_gib=40),
            {"engine_args": {"gpu_memory_utilization": 0.5}},
            ["raise `gpu_memory_utilization`"],
        ),
    ],
)
def test_what_the_models_own_config_rules_out(cluster, model, words):
    [problem] = plan(cluster, model, facts=LARGE).problems
    assert all(word in problem for word in words), problem


def follow(fix, cluster, models):
    """Reads the advice as a user would."""
    named = [models[int(number)] for number in re.findall(r"\bm(\d)\b", fix)]
    if found := re.match(r"lower `replicas` by (\d+)", fix):
        named[0]["replicas"] -= int(found[1])
    elif found := re.match(r"add (a|\d+) nodes?,? (?:each )?with (.*), or (?:free|set)", fix):
        gpus, cpus, memory = (re.search(rf"(\d+) {w}", found[2]) for w in ("GPU", "CPU", "GiB"))
        for _ in range(1 if found[1] == "a" else int(found[1])):
            sizes = [int(size[1]) if size else 0 for size in (cpus, gpus, memory)]
            cluster.append(NodeState.empty(Node(f"n{len(cluster)}", *sizes)))
    else:
        settings = re.findall(r"`(\w+)(?:` to |: )(\d+(?:\.\d+)?)", fix)
        assert settings and named, fix
        for model, (key, value) in itertools.product(named, settings):
            model[key] = float(value) if "." in value else int(value)


MODELS = st.builds(
    lambda size, replicas, cpus: size | {"replicas": replicas, "cpus": cpus},
    st.sampled_from(
        [{"gpu": gpu} for gpu in (0, 0.1, 0.3, 0.6, 0.95, 1, 1)]
        + [{"gpu": 1, "tensor_parallel": 2}, {"gpu": 1, "pipeline_parallel": 4}]
    ),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from([0, 0, 2, 12]),
)


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.lists(MODELS, min_size=1, max_size=3),
    st.sampled_from([0, 10**9, 14 * 10**9]),
)
def test_following_all_advice_makes_it_fit(gpus, models, parameters):
    cluster, facts = nodes(*gpus, gpu_memory_gib=24), ModelFacts(parameters=parameters)
    problems = plan(cluster, *models, facts=facts).problems
    advice = [problem.split("To make it fit, ")[1] for problem in problems]
    for fix in [c for c in advice if c.startswith("add")] + [*{c for c in advice if c[0] != "a"}]:
        follow(fix, cluster, models)
    assert plan(cluster, *models, facts=facts).fits, problems


def ray_grants(cards, amount):
    """Written apart from the product's own model of Ray."""
    cards = list(cards)
    if amount >= WHOLE:
        for _ in range(amount // WHOLE):
            if WHOLE not in cards:
                return None
            cards[cards.index(WHOLE)] = 0
    elif amount:
        fitting = [free for free in cards if free >= amount]
        if not fitting:
            return None
        cards[cards.index(min(fitting))] -= amount
    return tuple(cards)


@functools.cache
def reachable(cluster, demands):
    """Tries every order of reserving, every shape and every set of nodes."""
    for first, demand in enumerate(demands):
        for count in [n for n in range(1, len(cluster) + 1) if demand.ranks % n == 0]:
            for chosen in itertools.combinations(range(len(cluster)), count):
                after = list(cluster)
                for n in chosen:
                    cpus, cards = cluster[n]
                    after[n] = (
                        cpus - demand.cpus,
                        ray_grants(cards, demand.gpu * demand.ranks // count),
                    )
                if all(cpus >= 0 and cards is not None for cpus, cards in after) and reachable(
                    tuple(sorted(after)), demands[:first] + demands[first + 1 :]
                ):
                    return True
    return not demands


def cases(most_nodes, most_models, most_gpus):
    node = st.tuples(st.integers(2, 10), st.integers(0, most_gpus))
    share = st.fixed_dictionaries(
        {"gpu": st.sampled_from([0, 0.2, 0.3, 0.3, 0.4, 0.4, 0.5, 0.6, 0.7])}
    )
    sizes = st.sampled_from([1, 1, 2])
    whole = st.fixed_dictionaries(
        {"gpu": st.just(1), "tensor_parallel": sizes, "pipeline_parallel": sizes}
    )
    model = st.tuples(share | share.map(dict) | whole, st.integers(0, 4))

    def build(shapes, models):
        cluster = [NodeState.empty(Node(f"n{i}", *shape)) for i, shape in enumerate(shapes)]
        specs = [
            ModelSpec("s", f"m{i}", cpus=cpus, **rest) for i, (rest, cpus) in enumerate(models)
        ]
        return cluster, [demand_of(spec, ModelFacts(), cluster) for spec in specs]

    return st.builds(
        build,
        st.lists(node, min_size=1, max_size=most_nodes),
        st.lists(model, min_size=3, max_size=most_models),
    )


@given(cases(most_nodes=8, most_models=25, most_gpus=8))
def test_nothing_is_over_committed_and_ray_would_pick_the_planned_cards(case):
    cluster, demands = case
    cards, cpus = {state.node.name: state.free_cards for state in cluster}, Counter()
    for index, parts in place(demands, cluster).placed.items():
        assert {part.ranks * len(parts) for part in parts} == {demands[index].ranks}
        assert len({part.node for part in parts}) == len(parts)
        for part in parts:
            before = cards[part.node]
            cards[part.node] = after = ray_grants(before, units(part.gpus))
            assert part.cards == tuple(n for n, free in enumerate(before) if after[n] != free)
            cpus[part.node] += part.cpus
    assert all(cpus[state.node.name] <= state.node.cpus for state in cluster)


@settings(max_examples=500)
@given(cases(most_nodes=3, most_models=6, most_gpus=3))
def test_does_not_fit_agrees_with_exhaustive_search(case):
    cluster, demands = case
    free = tuple((state.free_cpus, state.free_cards) for state in cluster)
    assert (not place(demands, cluster).left_out) == reachable(free, tuple(demands))
