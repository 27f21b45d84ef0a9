"""The shortcut for warm requests never changes where one goes."""

import random

import pytest

from warmgate.routing.balance.obvious import obvious_choice
from warmgate.routing.balance.policy import Candidate, Request
from warmgate.routing.balance.prefix_policy import PREFIX, cost_at_warmest
from warmgate.routing.balance.replica import Replica
from warmgate.routing.balance.router import Router
from warmgate.routing.cache.key import read_prompt


@pytest.mark.parametrize("seed", range(8))
def test_the_policy_chooses_the_same_with_it(seed):
    pick, router, running, shortened = random.Random(seed), Router(), [], 0
    replicas = [Replica(str(n), str(n), 256) for n in range(4)]
    for replica in replicas:
        replica.scale, replica.prefill.speed = replicas[0].scale, pick.uniform(1e4, 2e5)
    chats = [[pick.choice(["", "Rules. " * 200]), f"Chat {n}."] for n in range(30)]
    for step in range(600):
        now, texts = step / pick.choice([99, 100]), pick.choice(chats)
        texts.append("word " * pick.choice([1, 100, 2000]))
        del texts[pick.randrange(3, 30) :]
        prompt = read_prompt({"messages": [{"role": "user", "content": t} for t in texts]}, 0)
        pick.choice(replicas).failing_until = now + (pick.random() < 0.05)
        router.is_cut_off = pick.random() < 0.05
        whole = router.weigh(prompt, replicas, now)
        at = whole.candidates.index(PREFIX.choose(whole.request, whole.candidates))
        obvious = obvious_choice(router, prompt, replicas, whole.cached_blocks, now)
        assert obvious in (None, at)
        shortened += obvious is not None
        running.append(router.begin(prompt, False, replicas[at], whole.cached_blocks[at], now))
        while len(running) > pick.randrange(2 + 8 * seed):
            router.release(running.pop(pick.randrange(len(running))), 100, now)
    assert 60 < shortened < 540


@pytest.mark.parametrize("reply_tokens", [0, 300, 5000])
def test_its_cost_is_the_policys(reply_tokens):
    warmest = Candidate("a", 700, 9, 40, 12_000, 1e4)
    [cost] = PREFIX.costs(Request(1000, 0, reply_tokens=reply_tokens), [warmest])
    assert cost_at_warmest(300, 9, 40, 12_000, reply_tokens) == pytest.approx(cost)
