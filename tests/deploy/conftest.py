import socket

import pytest


@pytest.fixture
def dead_port():
    """Refuses connections, and stays bound so that no other process takes it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
