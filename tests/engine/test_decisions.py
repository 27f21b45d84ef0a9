"""Roll-out, scaling and health, as pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from warmgate.engine.config.spec import ModelSpec, Scaling
from warmgate.engine.decisions.fleet.health import (
    BUSY_SECONDS,
    SLOW_SECONDS,
    Verdict,
    Vitals,
    judge,
)
from warmgate.engine.decisions.fleet.rollout import Member, Step, decide
from warmgate.engine.decisions.fleet.scaling import Load, Scaler


@given(st.integers(1, 5), st.integers(0, 5), st.integers(0, 2), st.randoms(use_true_random=False))
def test_a_roll_ends_and_is_never_more_than_one_replica_short(before, count, spare, random):
    room, made = max(before, count) + spare, 0
    members = [Member(f"old-{n}", is_serving=True, is_stale=True) for n in range(before)]
    holding = {member.id for member in members}
    for _ in range(400):
        step = decide(count, [replace(m, frees_room=m.is_stale) for m in members])
        members = [
            replace(m, is_leaving=True, is_serving=False) if m.id in step.retire else m
            for m in members
        ]
        members += [Member(f"new-{made + n}") for n in range(step.start)]
        made += step.start
        serving = sum(member.is_serving for member in members)
        assert serving >= min(before, count) - (not spare and before >= count)
        assert sum(not member.is_leaving for member in members) <= count + 1
        for member in list(members):
            index = members.index(member)
            if member.is_leaving and random.random() < 0.5:
                holding.discard(members.pop(index).id)
            elif member.id not in holding and not member.is_leaving:
                has_room = len(holding) < room
                holding |= {member.id} if has_room else set()
                members[index] = replace(member, lacks_room=not has_room)
            elif not member.is_leaving and random.random() < 0.3:
                members[index] = replace(member, is_serving=True)
        for index, member in enumerate(members):  # as the placer finds, a tick later
            members[index] = replace(member, lacks_room=member.lacks_room and len(holding) >= room)
        if all(m.is_serving and not m.is_stale for m in members) and len(members) == count:
            break
    else:
        pytest.fail(f"it never ends: {members}")
    assert made == count


SERVING, WAITING = {"is_serving": True}, {"lacks_room": True}


@pytest.mark.parametrize(
    ("count", "members", "step"),
    [
        (2, [SERVING | {"warmth": 9}, SERVING | {"warmth": 1}, SERVING | {"warmth": 5}], (0, "b")),
        (1, [SERVING, {}], (0, "b")),
        (1, [SERVING | {"is_stale": True}, WAITING], (0, "")),  # not downloaded yet
        (1, [{"is_stale": True}], (1, "a")),
        (1, [{"is_stale": True, "can_recover": True}, {}], (0, "")),
        (2, [{"is_stale": True, "can_recover": True}, SERVING], (1, "a")),
        (1, [SERVING | {"is_drained": True}, WAITING], (0, "")),
        (2, [SERVING | {"is_drained": True}, SERVING, WAITING], (0, "a")),
        (2, [SERVING | {"is_drained": True}] * 2 + [WAITING], (0, "a")),
        (1, [SERVING | {"is_drained": True, "must_go": True}], (1, "a")),
    ],
)
def test_who_goes(count, members, step):
    named = [Member(name, **fields) for name, fields in zip("abc", members, strict=False)]
    assert decide(count, named) == Step(step[0], tuple(step[1]))


def counts(scaling, loads, start=0):
    """One load each second. None: some gateway was not heard."""
    scaler = Scaler(start)
    return [
        scaler.observe(scaling, 10, Load(load or 0, load is not None), second)
        for second, load in enumerate(loads)
    ]


def test_up_quickly_but_not_for_a_blip_and_not_again_while_replicas_start():
    assert counts(Scaling(8), [5, 70, 5, 35, 35, 35, 35, 35]) == [1, 1, 1, 1, 1, 4, 4, 4]
    assert counts(Scaling(3), [999] * 4)[-1] == 3


def test_down_only_to_what_the_whole_window_needed():
    found = counts(Scaling(8, down_seconds=3), [40, 15, 0, 0, 0, 0, 0], start=4)
    assert found == [4, 4, 4, 4, 2, 1, 1]


def test_missing_figures_scale_nothing_down():
    assert counts(Scaling(8, 0, down_seconds=2), [None] * 9 + [0] * 3, start=4) == [4] * 11 + [0]
    scaler = Scaler(4)
    scaler.observe(Scaling(8), 10, Load(0, True), 0)
    assert scaler.observe(Scaling(8), 10, Load(0, True), 1000) == 4  # we were away ourselves


def test_the_first_request_wakes_a_model_at_once():
    assert counts(Scaling(4, 0, down_seconds=2), [0, 0, 1, 0, 0, 0]) == [0, 0, 1, 1, 1, 0]


def watched(seconds, first_rank, other_rank=lambda t: Vitals(0)):
    return judge([(t, [first_rank(t), other_rank(t)]) for t in range(int(seconds) + 1)])


def test_an_engine_is_stuck_only_without_any_sign_of_life():
    def idle(t):
        return Vitals(0.02 * t, progress=7)

    assert watched(5, idle) is Verdict.UNSURE and watched(9, idle) is Verdict.STUCK
    assert watched(9, lambda t: Vitals(0)) is Verdict.STUCK
    assert watched(9, lambda t: Vitals(0, progress=t // 8)) is Verdict.WORKS
    assert watched(9, lambda t: Vitals(0, has_answered=t == 8)) is Verdict.WORKS
    assert watched(100, idle, lambda t: Vitals(t)) is Verdict.UNSURE  # one long step
    assert watched(BUSY_SECONDS, idle, lambda t: Vitals(t)) is Verdict.STUCK
    assert watched(9, Vitals, lambda t: Vitals(0, is_stopped=True)) is Verdict.STUCK


def test_counters_that_are_slow_to_come_get_time_for_two_readings():
    def flooded(t):
        return Vitals(0, progress=t // 25 or None, is_slow=True)

    assert watched(49, flooded) is Verdict.UNSURE and watched(50, flooded) is Verdict.WORKS
    assert watched(SLOW_SECONDS, lambda t: Vitals(0, is_slow=True)) is Verdict.STUCK
    assert watched(9, lambda t: Vitals(0, is_stopped=True, is_slow=True)) is Verdict.STUCK


def test_what_restarts_an_engine_and_what_changes_its_weights():
    spec = ModelSpec("org/m", "m", engine_args={"a": 1, "lora_modules": ["sql=/x", '{"name":"b"}']})
    assert spec.lora_modules == ("sql", "b")
    reordered = dict(reversed(spec.engine_args.items()))
    assert spec.runs_like(
        replace(spec, replicas=Scaling(3), max_requests=1, policy="x", engine_args=reordered)
    )
    longer = replace(spec, engine_args=spec.engine_args | {"max_model_len": 9}, executable="/v")
    assert spec.differences(longer) == ["executable", "engine_args"]
    assert longer.weights == spec.weights != replace(spec, source="org/n").weights
    assert replace(spec, engine_args=spec.engine_args | {"revision": "2"}).weights != spec.weights
