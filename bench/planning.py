"""How long a plan takes for 200 nodes and 50 models: python -m bench.planning"""

import json
import random
import time

from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import Inspection
from warmgate.engine.decisions.placing.cards import order_of_asking
from warmgate.engine.decisions.placing.cluster import Node, NodeState
from warmgate.engine.decisions.plan import make_plan
from warmgate.engine.node.preview import planned_commands


def _model(number: int, pick: random.Random, most_replicas: int) -> ModelSpec:
    is_share = pick.random() < 0.4
    return ModelSpec(
        "source",
        f"model-{number}",
        replicas=pick.randint(1, most_replicas),
        gpu=pick.choice([0.1, 0.25, 0.3, 0.4, 0.6]) if is_share else 1,
        cpus=pick.choice([0, 2, 8]),
        tensor_parallel=1 if is_share else pick.choice([1, 1, 2, 4, 8]),
        pipeline_parallel=1 if is_share else pick.choice([1, 1, 1, 2]),
    )


def main() -> None:
    for most_replicas in (4, 12, 20, 40):
        seconds, fitting = [], 0
        for seed in range(10):
            pick = random.Random(seed)
            nodes = [
                NodeState.empty(Node(f"n{n}", 64, pick.choice([1, 2, 4, 8]))) for n in range(200)
            ]
            specs = [_model(number, pick, most_replicas) for number in range(50)]
            order_of_asking.cache_clear()
            started = time.perf_counter()
            unknown = {spec.name: Inspection() for spec in specs}
            plan = make_plan(specs, unknown, nodes, planned_commands, is_live=False)
            seconds.append(time.perf_counter() - started)
            fitting += plan.fits
        found = {"replicas_per_model_at_most": most_replicas, "of_10_fit": fitting}
        print(json.dumps({**found, "slowest_seconds": round(max(seconds), 2)}))


if __name__ == "__main__":
    main()
