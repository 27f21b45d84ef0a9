"""`warmgate bench --find-rate`: the search alone, its workloads, and one run on an engine."""

import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.processes import warmgate
from tests.support.upstreams import DONE, event, whole
from warmgate.cli.bench import rate_report
from warmgate.cli.bench.client import Client, Result
from warmgate.cli.bench.find_rate import find_rate
from warmgate.cli.bench.paced import PacedChats, PacedTrace, own_rate
from warmgate.cli.bench.search import Step, Target, assess, bounds, is_lost, next_rate
from warmgate.cli.bench.trace import Row
from warmgate.cli.bench.workloads import Chats
from warmgate.cli.failure import BadUsage

TRACE = [(at, Row(0, 1024, 2, [0, block])) for block, at in enumerate([0.0, 0.5, 4.0], 1)]


def search(measure, first=1.0):
    steps = []
    while rate := next_rate(steps, first):
        steps.append(measure(rate))
    return steps


def said(steps, trace_rate=None):
    return " ".join(rate_report.conclusions(rate_report.figures(steps, Target(1), trace_rate)))


@given(st.floats(1 / 32, 10_000))
def test_it_ends_within_a_tenth_below_the_capacity(capacity):
    steps = search(lambda rate: Step(rate, ("ttft",) * (rate > capacity)))
    assert capacity / 1.1 <= bounds(steps)[0] <= capacity and "at least" not in said(steps)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=20, max_size=20))
def test_whatever_is_measured_it_ends_below_every_miss(outcomes):
    left = iter(outcomes)

    def measure(rate):
        is_missed, kept_up = next(left)
        return Step(rate, ("ttft",) * is_missed, kept_up=kept_up)

    steps = search(measure)
    best = bounds(steps)[0] or 0
    assert all(step.rate > best for step in steps if step.missed or not step.kept_up)
    assert len({step.rate for step in steps}) == len(steps)


def test_it_gives_up_when_an_idle_server_misses():
    steps = search(lambda rate: Step(rate, ("ttft",), under_way=0.8 * rate))
    assert [step.rate for step in steps] == [1, 0.5, 0.25] and "No rate down to 0.25" in said(steps)


def test_a_slow_client_is_not_taken_for_a_slow_server():
    text = said(search(lambda rate: Step(rate, ("ttft",) * (rate > 8), kept_up=rate <= 8)))
    assert "at least 8.00" in text and "could not keep up" in text


def test_it_says_how_many_replicas_a_trace_needs(capsys):
    steps = search(lambda rate: Step(rate, ("ttft",) * (rate > 8), replicas=2))
    rate_report.print_figures(rate_report.figures(steps, Target(1), 13))
    text = capsys.readouterr().out
    assert "missed (ttft)" in text and "one for each 4.00" in text and "needs about 4." in text


def results(late=0, failed=0, error="429: full", gaps=(0.01,)):
    times = [2.0] * late + [0.5] * (100 - late - failed)
    served = [Result(0, first, 3, gaps=array("f", gaps)) for first in times]
    return served + [Result(0, error=error)] * failed


@pytest.mark.parametrize(
    ("late", "failed", "missed"), [(5, 0, ()), (6, 0, ("ttft",)), (0, 1, ()), (0, 2, ("failures",))]
)
def test_what_misses_the_target(late, failed, missed):
    step = assess(1, results(late, failed), Target(1))
    assert step.missed == missed and is_lost(100, late, failed) == bool(missed)
    assert not step.obstacle


def test_the_time_between_tokens_counts_only_with_a_target():
    slow = results(gaps=[0.01] * 9 + [0.2])
    missed = [assess(1, slow, Target(1, itl)).missed for itl in (None, 0.3, 0.1)]
    assert missed == [(), (), ("itl",)]


def test_what_no_rate_can_mend_ends_the_search():
    too_long = results(failed=9, error="400: too long")
    [step] = search(lambda rate: assess(rate, too_long, Target(1)))
    assert "400: too long" in said([step])
    [step] = search(lambda rate: assess(rate, results(gaps=()), Target(1, 0.1)))
    assert "two tokens" in said([step])


def test_a_trace_keeps_its_bursts_and_begins_again():
    assert own_rate(TRACE) == 0.5
    assert PacedTrace(TRACE, 0).moments(6) == [at / 12 for at in (0, 0.5, 4, 6, 6.5, 10)]
    with pytest.raises(BadUsage, match="different timestamps"):
        own_rate(TRACE[:1])


@pytest.mark.parametrize(
    "workload",
    [
        lambda seed: PacedChats(Chats(1, 3, 50, 20, 2, 2), seed),
        lambda seed: PacedTrace(TRACE, seed),
    ],
    ids=["chats", "trace"],
)
async def test_no_step_sends_the_text_of_an_earlier_one(rig, engine, workload):
    starts = []

    @engine.answers
    async def _(seen):
        seen.send(whole(event("a") + event("b") + DONE) if len(starts) < 3 else whole(status=400))

    def new_client(seed):
        starts.append(len(engine.seen))
        return Client(rig.session, [engine.url], "m", seed)

    steps = await find_rate(new_client, workload, Target(60), 200, 0.1, seed=1)
    sent = [json.loads(seen.body)["messages"][0]["content"][:64] for seen in engine.seen]
    first, second = sent[: starts[1]], sent[starts[1] : starts[2]]
    assert len(steps) == 3 and steps[0].itl_p95 is not None
    assert len(set(first)) < len(first) == 40 and set(first).isdisjoint(second)


@pytest.mark.parametrize(
    ("words", "text"), [("--find-rate", "--ttft-p95 2"), ("--itl-p95 1", "go with --find-rate")]
)
async def test_flags_that_go_together(engine, words, text):
    done = warmgate("bench", "--url", engine.url, *words.split())
    assert done.returncode == 2 and text in done.stderr


@pytest.mark.slow
def test_the_rate_of_a_simulated_engine(launch):
    """It computes 50 such prompts a second. A step of one second lets a few more pass."""
    sim = launch.sim("--sim-step-seconds", 0.002, "--sim-prefill-speed", 10_000)
    url, plot = launch.proxy([sim.url]).url, launch.folder / "curve.png"
    chats = ["--turns", 1, "--system-tokens", 0, "--turn-tokens", 200, "--reply-tokens", 3]
    targets = ["--ttft-p95", 0.4, "--itl-p95", 5, "--step-seconds", 1]
    done = warmgate(
        "bench", "--url", url, *chats, "--find-rate", *targets, "--json", "--plot", plot
    )
    found = json.loads(done.stdout)
    assert done.returncode == 0 and 0 < found["rate"] < 80 and found["replicas"] == 1
    for step in found["steps"]:
        assert (step["rate"] <= found["rate"]) == (step["kept_up"] and step["ttft_p95"] <= 0.4)
        assert step["itl_p95"] > 0 and (step["hit_rate"] or 0) < 0.05
    assert plot.read_bytes().startswith(b"\x89PNG")
