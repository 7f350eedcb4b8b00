import os

import pytest

from fdcomm.compat import Client
from fdcomm.messages import new_id

pytest.register_assert_rewrite("tests.compat.contract")

from ..support import tcp_address  # noqa: E402
from .support import Bytes, HandEngine, PlainSockets, files_of  # noqa: E402


@pytest.fixture(autouse=True)
def _no_fastdeploy_settings_from_the_shell(monkeypatch):
    for variable in [each for each in os.environ if each.startswith(("FD_", "ZMQ_SEND_"))]:
        monkeypatch.delenv(variable)


@pytest.fixture
def name():
    name = f"fdcomm-test-{new_id()[:12]}"
    yield name
    for path in files_of(name):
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


@pytest.fixture
def engine(sockets, name):
    return HandEngine(sockets, name, "per-query")


@pytest.fixture
def client(name):
    with Client(name, "per-query", tokenizer=Bytes()) as client:
        yield client
