import os
from pathlib import Path

import pytest

from fdcomm.messages import new_id

from ..support import tcp_address
from .support import PlainSockets


@pytest.fixture(autouse=True)
def _no_fastdeploy_settings_from_the_shell(monkeypatch):
    for variable in [each for each in os.environ if each.startswith(("FD_", "ZMQ_SEND_"))]:
        monkeypatch.delenv(variable)


@pytest.fixture
def name():
    name = f"fdcomm-test-{new_id()[:12]}"
    yield name
    for path in Path("/dev/shm").glob(f"*{name}*"):
        path.unlink()


@pytest.fixture
def place(mode, name):
    """An address that suits the mode."""
    return tcp_address() if mode == "per-step" else name


@pytest.fixture
def sockets(name):
    sockets = PlainSockets()
    yield sockets
    sockets.close()
