"""Tenants under `serve`, on a real Ray."""

import os
import signal

import pytest

from tests.support.gateways import chat
from tests.support.processes import http
from tests.support.ray_cluster import given_to
from tests.support.tenants import entry
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_an_edit_reaches_the_gateway_and_restarts_nothing(launch):
    model = {"source": "m", "engine": "sim"}
    served = launch.serve("-c", launch.file(model, tenants=[entry("a")])).ready()

    def statuses():
        url = f"{served.url}/v1/chat/completions"
        return [http(url, chat(max_tokens=1), key)[0] for key in (None, "sk-a", "sk-b")]

    def processes():
        status = served.status()
        return status["nodes"][0]["gateway_pid"], status["replicas"][0]["parts"]

    assert statuses() == [401, 200, 401]
    before = processes()
    assert given_to(before[1][0])[0]["scheduling_policy"] == "priority"
    launch.file(model, tenants=[entry("b")])
    served.process.send_signal(signal.SIGHUP)
    served.wait(lambda: statuses() == [401, 401, 200])
    assert processes() == before


def test_a_frozen_controller_and_a_typo_are_loud_and_a_new_gateway_stays_shut(launch):
    model = {"source": "m", "engine": "sim"}
    served = launch.serve("-c", launch.file(model, tenants=[entry("a", admin=True)])).ready()

    def is_stalled(cause):
        return b'stalled{cause="%b"} 1' % cause in http(f"{served.url}/metrics")[2]

    def page():
        return http(f"{served.url}/status.json", key="sk-a")[2]

    served.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: is_stalled(b"controller"))
        assert b"goes on working" in page()
    finally:
        served.process.send_signal(signal.SIGCONT)
    launch.file(model, tenants=[entry("a", keys=[], priorty="low")])
    served.wait(lambda: is_stalled(b"file") and not is_stalled(b"controller"))
    served.wait(lambda: b"revoked" in page())
    launch.file(model, tenants=[])
    served.wait(lambda: not is_stalled(b"file"))
    os.kill(before := served.status()["nodes"][0]["gateway_pid"], signal.SIGKILL)
    served.wait(lambda: served.status()["nodes"][0]["gateway_pid"] not in (before, None))
    served.wait(lambda: http(f"{served.url}/readyz")[0] == 200)
    assert http(f"{served.url}/v1/chat/completions", chat())[0] == 401
