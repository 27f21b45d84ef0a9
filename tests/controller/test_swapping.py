"""Models that give way to each other, through the real controller, in virtual time."""

import itertools
import random

import pytest

from tests.support.controlled import Controlled, model
from tests.support.fake_ray import DOWNLOAD_SECONDS
from tests.support.virtual_time import in_virtual_time, now
from tests.support.waiting import thorough

pytestmark = pytest.mark.slow


def sleeper(name, least=0, most=1, **keys):
    scaling = {"min": least, "max": most, "target_requests": 4, "down_seconds": 3600}
    return model(name, replicas=scaling, **keys)


def running(world):
    return "".join(sorted(engine.launch.spec.name for engine in world.serving()))


async def use(world, *names):
    """One request for each in turn, which leaves it idle."""
    for name in names:
        world.load[name] = 1
        await world.until(lambda name=name: world.serving(name))
        await world.run_for(1)
        world.load[name] = 0
        await world.run_for(5)


async def longest_waits(world, seconds):
    """By model, the longest time for which it had load and no replica."""
    waits, served_at, end = dict.fromkeys(world.load, 0), {}, now() + seconds
    while now() < end:
        for name, load in world.load.items():
            if world.serving(name) or not load or name not in served_at:
                served_at[name] = now()
            waits[name] = max(waits[name], now() - served_at[name])
        await world.run_for(0.5)
    return waits


def assert_none_was_refused(world):
    for table in world.tables:
        served = {entry.model for entry in table.replicas if not entry.draining}
        assert all(entry.hold or entry.name in served for entry in table.models), table


@in_virtual_time
async def test_the_longest_idle_gives_way_and_sleeps():
    world = await Controlled(2).serve(*map(sleeper, "abc"))
    await use(world, "a", "b", "a")
    world.load["c"] = 1
    await world.until(lambda: running(world) == "ac", 7)
    await world.run_for(60)
    assert running(world) == "ac" and len(world.cluster.ranks) == 3
    assert (world.model("b").state, world.model("b").reason) == ("asleep", "It gave way to c.")
    assert_none_was_refused(world)


@in_virtual_time
async def test_its_requests_finish_and_status_says_who_gives_way_to_whom():
    world = await Controlled(1).serve(*map(sleeper, "ab"))
    world.load["a"] = 1
    [engine] = await world.until(world.serving)
    engine.in_flight, world.load["b"] = 1, 1
    await world.run_for(3)
    a, b = (replica.reason for replica in world.replicas())
    assert "gives way to b once" in a and "that of a-0, once" in b
    await world.run_for(150)
    assert engine.is_running, "`drain_seconds` would cut a request that has nowhere to go on"
    assert "gives way to b, and" in world.replicas(id="a-0")[0].reason
    [newcomer] = world.replicas(id="b-0")
    assert "that of a-0." in newcomer.reason and not newcomer.blocked
    engine.in_flight = 0
    await world.until(lambda: running(world) == "b", 6)
    assert_none_was_refused(world)


@pytest.mark.parametrize(("names", "load_seconds"), [("ab", 3), ("ab", 10), thorough("abcd", 60)])
@in_virtual_time
async def test_busy_models_take_turns(names, load_seconds):
    world = await Controlled(1).serve(*(sleeper(n, load_seconds=load_seconds) for n in names))
    world.load.update(names)
    waits = await longest_waits(world, seconds := load_seconds * 25)
    assert max(waits.values()) < min(600, len(names) * max(20, 4 * load_seconds))
    order = [rank.launch.spec.name for rank in world.cluster.ranks]
    assert order == list(itertools.islice(itertools.cycle(order[: len(names)]), len(order)))
    assert set(order) == set(names)
    loading = len(order) * load_seconds / seconds
    assert loading < (0.3 if len(names) == 2 else 0.6)
    assert_none_was_refused(world)


@in_virtual_time
async def test_turns_are_short_enough_for_the_time_that_requests_are_held():
    limits = {"limits": {"start_seconds": 20}}
    world = await Controlled(1).serve(*map(sleeper, "ab"), gateway=limits)
    world.load.update("ab")
    assert max((await longest_waits(world, 100)).values()) < 17


@in_virtual_time
async def test_an_idle_model_goes_before_a_busy_one_whose_turn_is_over():
    world = await Controlled(2).serve(*map(sleeper, "abc"))
    world.load.update("ab")
    await world.run_for(100)
    world.load["b"] = 0
    await world.run_for(2)
    world.load["c"] = 1
    await world.until(lambda: running(world) == "ac", 8)
    assert len(world.cluster.ranks) == 3


@in_virtual_time
async def test_a_min_is_never_given_up_and_is_taken_back():
    world = await Controlled(2).serve(sleeper("a", 1, 2), sleeper("b"), sleeper("c", gpu=1))
    world.load["a"] = 8
    await world.until(lambda: running(world) == "aa")
    world.load["b"] = 1
    await world.until(lambda: running(world) == "ab", 8)
    world.load["a"], world.load["c"] = 0, 1
    world.tables.clear()
    await world.run_for(100)
    assert world.fewest_listed("a") == 1
    world.write(sleeper("a", 2, 3), sleeper("b"), sleeper("c"))
    await world.until(lambda: running(world) == "aa", 30)
    await world.until(lambda: not world.entry("b").hold and not world.entry("c").hold, 10)
    assert "needs 1 GPU" in world.entry("b").reason


@in_virtual_time
async def test_a_model_that_scales_up_takes_from_an_idle_one_and_not_a_busy_ones_last():
    world = await Controlled(2).serve(sleeper("a", 1, 2), sleeper("b"))
    world.load["b"] = 1
    await world.until(lambda: running(world) == "ab")
    world.load["a"] = 100
    await world.run_for(60)
    assert running(world) == "ab" and len(world.cluster.ranks) == 2
    world.load["b"] = 0
    await world.until(lambda: running(world) == "aa", 16)


@in_virtual_time
async def test_two_overloaded_models_end_with_even_numbers_and_stay_so():
    world = await Controlled(5).serve(sleeper("a", most=5), sleeper("b", most=5))
    world.load["a"] = 100
    await world.until(lambda: running(world) == "aaaaa")
    world.load["b"] = 100
    await world.run_for(80)
    assert running(world) == "aaabb" and len(world.cluster.ranks) == 7


@in_virtual_time
async def test_a_large_model_gets_its_turn_among_small_ones():
    world = await Controlled(1, 1).serve(*map(sleeper, "abc"), sleeper("d", tensor_parallel=2))
    world.load.update("abcd")
    assert max((await longest_waits(world, 130)).values()) < 70
    assert_none_was_refused(world)


@in_virtual_time
async def test_only_those_give_way_whose_room_is_of_use():
    small, cpu = sleeper("a", gpu=0.3), sleeper("b", gpu=0, cpus=1)
    world = await Controlled(2).serve(model("f", gpu=0.7), small, cpu, sleeper("c"), sleeper("d"))
    await use(world, *"abcd")
    assert running(world) == "abdf"


@in_virtual_time
async def test_nobody_gives_way_for_a_client_that_has_left():
    world = await Controlled(1).serve(*map(sleeper, "ab"))
    world.load["a"] = 1
    await world.until(world.serving)
    world.load["b"] = 1
    await world.run_for(2)
    world.load["b"] = 0
    await world.run_for(100)
    assert len(world.cluster.ranks) == 1
    assert_none_was_refused(world)


@in_virtual_time
async def test_a_model_that_cannot_start_displaces_a_busy_one_only_once():
    world = await Controlled(1).serve(sleeper("a"), sleeper("b", broken=True))
    world.load["a"] = 1
    await world.until(world.serving)
    world.load["b"] = 1
    await world.run_for(120)
    assert running(world) == "a" and not world.entry("b").hold
    assert sum(rank.launch.spec.name == "a" for rank in world.cluster.ranks) == 2


@in_virtual_time
async def test_a_model_that_is_not_known_to_be_idle_keeps_its_turn():
    world = await Controlled(1).serve(sleeper("a"))
    await use(world, "a")
    world.is_gateway_heard = False
    await world.start()
    world.write(sleeper("a"), model("b"))
    await world.run_for(12)
    assert running(world) == "a"
    await world.until(lambda: running(world) == "b")


@in_virtual_time
async def test_weights_are_fetched_while_the_other_still_serves():
    world = await Controlled(1).serve(sleeper("a"), sleeper("b", engine="vllm"))
    await use(world, "a")
    world.load["b"] = 1
    await world.run_for(DOWNLOAD_SECONDS - 1)
    assert running(world) == "a" and "fetched" in world.replicas(id="b-0")[0].reason
    await world.until(lambda: running(world) == "b", 10)


@in_virtual_time
async def test_a_model_wakes_where_it_has_run_before():
    brief = {"min": 0, "max": 1, "down_seconds": 20}
    world = await Controlled(1, 1).serve(model("a", replicas=brief), model("b", replicas=brief))
    await use(world, "a", "b")
    await world.until(lambda: not world.cluster.groups)
    await use(world, "b", "a")
    a, b, b_again, a_again = (rank.node for rank in world.cluster.ranks)
    assert (a_again, b_again) == (a, b) and a is not b


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 20))])
@in_virtual_time
async def test_under_shifting_load_every_request_is_held_and_then_served(seed):
    draw, shapes = random.Random(seed), [{"gpu": 1}, {"gpu": 0.5}, {"tensor_parallel": 2}]
    models = (sleeper(name, most=2, **draw.choice(shapes)) for name in "abcde")
    world = await Controlled(2, seed=seed).serve(*models)
    for _ in range(4):
        for name in "abcde":
            world.load[name] = draw.choice([0, 0, 1, 8])
        assert max((await longest_waits(world, draw.choice([5, 110]))).values()) < 100
    assert_none_was_refused(world)
    assert not world.cluster.overasked


@pytest.mark.parametrize("other_load", [0, 1])
@pytest.mark.parametrize("moved", [sleeper("a"), model("a")], ids=["sleeper", "fixed"])
@in_virtual_time
async def test_a_needed_replica_on_a_drained_node_takes_anothers_room(moved, other_load):
    world = await Controlled(1, 1).serve(moved, sleeper("b"))
    await use(world, "a", "b")
    world.load.update(a=1, b=other_load)
    [old] = world.serving("a")
    world.drain(old.node)
    waits = await longest_waits(world, 12 if other_load else 30)
    await world.until(lambda: not old.is_running, 30)
    assert waits["a"] == 0 and running(world) == "a"


@in_virtual_time
async def test_an_idle_replica_on_a_drained_node_sleeps_and_disturbs_nobody():
    world = await Controlled(1, 1).serve(*map(sleeper, "ab"))
    await use(world, "a", "b")
    [old], [other] = world.serving("a"), world.serving("b")
    world.drain(old.node)
    await world.until(lambda: world.model("a").state == "asleep" and not old.is_running, 10)
    assert other.is_running
    await use(world, "a")
    assert running(world) == "a"
    assert_none_was_refused(world)
