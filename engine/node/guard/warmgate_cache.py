"""vLLM's tier for pulls between engines, with a port that only the cluster's engines can use.

vLLM tells whoever connects there how to read its cache. So both ends use ZeroMQ's CURVE, with a
key pair that is made from the cluster's token. Nobody gets a word out of it without the public key,
which is as secret as the token. Only an engine with a `host_cache` imports this.
"""

import hashlib
import os
from types import SimpleNamespace
from typing import Any

import zmq
from vllm.v1.kv_offload.tiering.p2p.control import zmq as control
from vllm.v1.kv_offload.tiering.p2p.manager import P2PSecondaryTierManager
from zmq.utils import z85

__all__ = ["P2PSecondaryTierManager"]

_TOKEN = os.environ["WARMGATE_CLUSTER_TOKEN"].partition(",")[0]
_SECRET = z85.encode(hashlib.sha256(f"cache:{_TOKEN}".encode()).digest())
_PUBLIC = zmq.curve_public(_SECRET)


class _Context(zmq.Context):  # type: ignore[misc]
    def socket(self, kind: int, *arguments: Any, **named: Any) -> Any:
        made = super().socket(kind, *arguments, **named)
        if kind == zmq.ROUTER:
            made.curve_server, made.curve_secretkey = True, _SECRET
        elif kind == zmq.DEALER:
            made.curve_serverkey = made.curve_publickey = _PUBLIC
            made.curve_secretkey = _SECRET
        return made


# Only that module's sockets are changed. The engine's other ones stay as they are.
control.zmq = SimpleNamespace(**vars(control.zmq) | {"Context": _Context})
