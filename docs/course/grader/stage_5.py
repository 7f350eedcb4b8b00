"""Slow reader."""

import types

from .checking import check, expect
from .rigs import ClientRig, EngineRig, row


def numbers(outputs, key):
    return [seq for each, seq, _ in outputs if each == key]


@check("stop-at-the-limit")
def window_end(minifd):
    """window_end is the end of the log or the limit, whichever comes first."""
    log = minifd.Log(model=None)
    log.rows = [row("x")] * 5
    expect("the end, for 5 rows and limit 3", minifd.Cursor("a#1", log, 2, 3).window_end(), 3)
    expect("the end, for 5 rows and limit 9", minifd.Cursor("a#1", log, 2, 9).window_end(), 5)


@check("move-the-window")
def moving(minifd):
    """A slow reader's outputs wait in its log until a sync makes room. The others' flow."""
    rig = EngineRig(minifd)
    rig.submit("alice", "slow#1", "x " * 8, limit=2)
    rig.submit("alice", "fast#2", "x " * 8, limit=8)
    rig.step(8)
    outputs = rig.outputs()
    expect("the outputs sent with a limit of 2", numbers(outputs, "slow#1"), [0, 1])
    expect("the outputs sent with a limit of 8", numbers(outputs, "fast#2"), list(range(8)))
    for _ in range(2):
        rig.status("alice", {"slow#1": [1, 5], "never-submitted#3": [0, 5]})
    rig.step()
    sent = numbers(rig.outputs(), "slow#1")
    expect("the outputs sent after 0 and 1, once two syncs say next 1, limit 5", sent, [2, 3, 4])


@check("make-room")
def reading(minifd):
    """read waits without the lock, and counts what it returns."""
    rig = ClientRig(minifd)
    stream = rig.open()
    merged = minifd.Output("A B C ", count=3)

    def get(block=True, timeout=None):
        rig.lock.must_be_free("while read waits for an output")
        return merged

    stream.outputs = types.SimpleNamespace(get=get)
    expect("read returns", rig.client.read(stream), merged)
    expect("stream.consumed, after an output whose count is 3", stream.consumed, 3)
    rig.lock.must_be_free("when read returns")


@check("make-room")
def making_room(minifd):
    """read raises the limit each time that half a window is used, and no more often."""
    minifd.WINDOW = 8
    rig = ClientRig(minifd)
    stream = rig.open()
    rig.out(stream, 0, *[row("x")] * 8)
    limits = {}
    for consumed in range(1, 9):
        rig.client.read(stream)
        for message in rig.messages():
            limits[consumed] = message["want"][stream.key][1]
    expect("with WINDOW = 8, {outputs read: limit in the sync}", limits, {4: 12, 8: 16})


@check("make-room")
def merged_outputs(minifd):
    """A merged output that jumps past the half-way mark raises the limit too."""
    minifd.WINDOW = 8
    rig = ClientRig(minifd)
    stream = rig.open()
    rig.out(stream, 0, row("xxxxx", count=5))
    rig.client.read(stream)
    wants = [message["want"][stream.key] for message in rig.messages()]
    expect("with WINDOW = 8 and 5 read at once, the syncs say", wants, [[5, 13]])
