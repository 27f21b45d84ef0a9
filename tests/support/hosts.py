"""Machines made of network namespaces, on one bridge, with no route out."""

import contextlib

import pytest

from bench.hosts import Network, can_make_hosts
from tests.support.ray_cluster import RayCluster
from tests.support.waiting import require, require_program


def _network():
    require_program("ip")
    require(can_make_hosts(), "needs root, to make network namespaces")
    return contextlib.closing(Network())


@pytest.fixture
def network():
    with _network() as made:
        yield made


@pytest.fixture(scope="module")
def network_once():
    with _network() as made:
        yield made


@pytest.fixture
def cluster(network, launch):
    return RayCluster(launch, network)
