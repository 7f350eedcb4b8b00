"""Running out of descriptors is an error to report. libzmq would end the process."""

import re
import sys

import pytest

import fdcomm

from ..support import PATIENCE, allow_descriptors, wait_until
from .rig import assert_serves, is_ready

WITH_128_DESCRIPTORS = """
import resource, sys
from fdcomm.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
sys.exit(main())
"""

# It takes every descriptor, and then gives one back at a time until a call works.
RUNNING_OUT = """
import os, resource
from tests.engines import counted

def call(**limits):
    with fdcomm.Client(client.address, **limits) as new:
        text = "".join(output.text for output in new.generate("x", max_tokens=2))
    assert text == counted("x", 2)

def works():
    try:
        call(connect_timeout=0.3, grace=0.3)
    except fdcomm.Error as error:
        print("refused:", error, flush=True)
        return False
    return True

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
hoard = []
try:
    while True:
        hoard.append(os.dup(0))
except OSError:
    pass
while not works():
    os.close(hoard.pop())
for descriptor in hoard:
    os.close(descriptor)
call()
"""
NAMES_THE_CAUSE = "descriptor|open files"


@pytest.mark.parametrize("mode", ["per-query", "per-worker"])
def test_an_engine_takes_no_more_clients_than_it_has_descriptors_for(rig):
    allow_descriptors(4096)
    rig.shrink(connect_timeout=2)
    engine = rig.engine(program=[sys.executable, "-c", WITH_128_DESCRIPTORS])
    first = rig.client(connect_timeout=PATIENCE)
    assert_serves(first)

    crowd = [rig.client() for _ in range(60)]
    errors = []
    # No faster: libzmq accepts before fdcomm can look, so only the spare descriptors take a burst.
    for start in range(0, 60, 5):
        with rig.within(rig.limits.connect_timeout + 1, "five clients are served or refused"):
            calls = [rig.background(assert_serves, client) for client in crowd[start : start + 5]]
            errors += [call.exception(PATIENCE) for call in calls]
    refusals = [error for error in errors if error is not None]
    assert engine.popen.poll() is None
    assert 0 < len(refusals) < 60
    for error in refusals:
        assert isinstance(error, (fdcomm.Overloaded, fdcomm.Unavailable)), error
    assert any(re.search(NAMES_THE_CAUSE, str(error)) for error in refusals)
    engine.wait_for(NAMES_THE_CAUSE)
    assert_serves(first)

    for closing in [rig.background(client.close) for client in crowd]:
        closing.result(PATIENCE)
    late = rig.client()
    wait_until(lambda: is_ready(late), "a place to come free")
    assert_serves(late)


@pytest.mark.parametrize("mode", ["per-query", "per-worker"])
def test_a_client_that_runs_out_of_descriptors_raises_an_error_of_ours(rig):
    rig.engine()
    files = rig.files()
    script = rig.script(RUNNING_OUT)
    assert script.wait(2 * PATIENCE) == 0
    assert re.search(f"refused: .*({NAMES_THE_CAUSE})", script.output)
    wait_until(lambda: rig.files() == files, "its files to go")
