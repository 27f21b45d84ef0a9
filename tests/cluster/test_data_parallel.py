"""Data-parallel groups on two hosts with eight declared GPUs each."""

import json
import sys

import pytest

from tests.support.ray_cluster import RayCluster, given_to
from tests.support.waiting import thorough
from warmgate.engine.config.engine_args import parse_flags

pytestmark = pytest.mark.slow
EXPERTS = {"name": "m", "engine_args": {"enable_expert_parallel": True}}
# Lighter than the simulated engine, of which sixteen would take long to start.
STAND_IN = f"""#!{sys.executable} -S
import http.server, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b'{{"data": [{{"id": "m"}}]}}'
        head = b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % len(body)
        self.wfile.write(head + body)
    do_POST = do_GET

host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
http.server.ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def two_nodes(network_once, launch_once):
    cluster = RayCluster(launch_once, network_once)
    cluster.add(gpus=8, cpus=8), cluster.add(gpus=8, cpus=8)
    (folder := launch_once.folder / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 4, "num_experts": 64}))
    (folder / "vllm").write_text(STAND_IN)
    (folder / "vllm").chmod(0o755)
    return cluster, EXPERTS | {"source": str(folder), "executable": str(folder / "vllm")}


@pytest.mark.parametrize(("tensor", "data"), [(8, 2), thorough(1, 16)])
def test_each_ranks_command_and_environment(two_nodes, launch, tensor, data):
    cluster, model = two_nodes
    model = model | {"tensor_parallel": tensor, "data_parallel": data}
    served = cluster.serve(model)
    [replica] = served.until_ready(1, seconds=240)
    plan = json.loads(served.ask("plan", "-c", launch.file(model), "--json").stdout)
    assert cluster.reserved() == [[{"GPU": tensor}] * data]
    cards, ports = {host.address: [] for host in cluster.hosts}, set()
    for rank, part in enumerate(replica["parts"]):
        flags, env = given_to(part)
        node = cluster.hosts[rank * 2 // data].address
        wanted = {
            "data_parallel_size": str(data),
            "data_parallel_rank": str(rank),
            "data_parallel_address": cluster.head.address,
            "enable_expert_parallel": "true",
            "host": node,
        }
        assert wanted.items() <= flags.items() and not flags.keys() & {"headless", "nnodes"}
        assert flags.get("tensor_parallel_size", "1") == str(tensor)
        assert part["url"] == f"http://{node}:{flags['port']}"
        assert (env["VLLM_HOST_IP"], env["NCCL_SOCKET_IFNAME"]) == (node, "=eth0")
        cards[node] += env["CUDA_VISIBLE_DEVICES"].split(",")
        ports.add(flags["data_parallel_rpc_port"])
        planned = parse_flags(plan["replicas"][0]["parts"][rank]["command"][3:])
        differing = {name for name in planned if planned[name] != flags.get(name)}
        assert differing <= {"port", "data_parallel_rpc_port"}
    assert [sorted(own) for own in cards.values()] == [list("01234567")] * 2 and len(ports) == 1
    assert served.ask("down").returncode == 0 and not cluster.warmgates_processes()
