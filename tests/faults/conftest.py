import contextlib

import pytest

pytest.register_assert_rewrite("tests.faults.rig")

from .rig import Rig  # noqa: E402


@pytest.fixture
def rig(mode, ipc_directory, record_property):
    """One for each mode, unless the test says otherwise."""
    with contextlib.ExitStack() as stack:
        yield Rig(mode, ipc_directory, stack, record_property)
