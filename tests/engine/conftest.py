import pytest

import fdcomm

from ..support import PATIENCE


@pytest.fixture
def client(ipc):
    with fdcomm.Client(ipc, connect_timeout=PATIENCE, stall_timeout=PATIENCE) as client:
        yield client
