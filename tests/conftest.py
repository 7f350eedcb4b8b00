import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from .support import MODES, short_directory, tcp_address  # noqa: E402


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    monkeypatch.delenv("FDCOMM_SECRET", raising=False)
    monkeypatch.delenv("FDCOMM_API_KEY", raising=False)


@pytest.fixture
def ipc_directory():
    with short_directory() as directory:
        yield directory


@pytest.fixture
def ipc(ipc_directory):
    return f"ipc://{ipc_directory}/engine"


@pytest.fixture
def tcp():
    return tcp_address()


@pytest.fixture(params=["ipc", "tcp"])
def address(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def give_away(monkeypatch):
    """Make files another account's. Only root can, so anybody else becomes another account."""
    ours = os.geteuid()

    def give(*paths):
        if ours == 0:
            for path in paths:
                os.lchown(path, 65534, -1)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: ours + 1)

    return give
