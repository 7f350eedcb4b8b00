import dataclasses
import os
import pickle
import random
import struct
import tracemalloc
from collections import namedtuple

import pytest

from fdcomm.compat import Array, frames, packing, pickles

from .support import recorded

EDGES = [
    sign * 2**bits + step
    for bits in (5, 7, 8, 15, 16, 31, 32)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]


def random_value(dice, depth=3):
    length = dice.choice([0, 1, 15, 16, 31, 32, 255, 256, 65536 if dice.random() < 0.02 else 3])
    scalars = [
        None,
        True,
        False,
        dice.choice([*EDGES, 2**64 - 1, -(2**63)]),
        dice.uniform(-1e9, 1e9),
    ]
    scalars += [dice.choice("aé€😀") * length, bytes([dice.randrange(256)]) * length]
    if depth == 0 or dice.random() < 0.4:
        return dice.choice(scalars)
    items = [random_value(dice, depth - 1) for _ in range(dice.choice([0, 1, 2, 3, 16]))]
    return (
        items
        if dice.random() < 0.5
        else {dice.choice([at, str(at)]): item for at, item in enumerate(items)}
    )


VALUES = [random_value(random.Random(seed)) for seed in range(300)] + [
    [0] * 65536,
    dict.fromkeys(range(65536)),
]


def test_messagepack_agrees_with_the_msgpack_package_both_ways():
    msgpack = pytest.importorskip("msgpack")
    for value in VALUES:
        theirs = msgpack.packb(value)
        assert packing.pack(value) == theirs
        assert repr(packing.unpack(theirs)) == repr(value)
    assert packing.unpack(msgpack.packb(0.5, use_single_float=True)) == 0.5


def test_pickles_agree_with_the_pickle_module_both_ways():
    for number, value in enumerate(VALUES):
        assert repr(pickles.loads(pickle.dumps(value, 3 + number % 3))) == repr(value)
        assert repr(pickle.loads(pickles.dumps(value))) == repr(value)


def test_arrays_named_tuples_and_dataclasses_are_packed_as_lists_and_dicts():
    array = Array("<i2", (2, 2), struct.pack("<4h", 1, 2, 3, -4))
    value = [
        array,
        namedtuple("Pair", "a b")(1, 2),
        dataclasses.make_dataclass("Box", ["inside"])(array),
    ]
    assert packing.unpack(packing.pack(value)) == [
        [[1, 2], [3, -4]],
        [1, 2],
        {"inside": [[1, 2], [3, -4]]},
    ]
    with pytest.raises(TypeError, match="object"):
        packing.pack(object())


def test_a_damaged_frame_raises_value_error_and_nothing_else():
    dice, refused = random.Random(1), 0
    names = ("per-step", "logprobs-per-query", "request-pickle", "request-json")
    for frame in [recorded(name)[0][-1] for name in names] * 1000:
        damaged = bytearray(
            frame if dice.random() < 0.9 else frame[: dice.randrange(1, len(frame))]
        )
        for _ in range(dice.randint(1, 3)):
            damaged[dice.randrange(len(damaged))] = dice.randrange(256)
        try:
            frames.decode(bytes(damaged))
        except ValueError:
            refused += 1
    assert refused > 1000


def test_a_pickle_that_names_anything_else_is_refused_by_name_and_not_run(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in (2, 3, 4, 5):
        with pytest.raises(ValueError, match="posix.mkdir"):
            pickles.loads(pickle.dumps(MakesDirectory(), protocol))
    assert not list(tmp_path.iterdir())


def doubled(kind, times):
    value = kind([1])
    for _ in range(times):
        value = kind([value, value])
    return pickle.dumps(value, 4)


GREEDY = {
    "a list that doubles": doubled(list, 60),
    "a key that doubles": b"\x80\x04}" + doubled(tuple, 60)[2:-1] + b"Ns.",
    "a string named often": pickle.dumps(["x" * 20_000] * 20_000),
    "a list inside itself": b"\x80\x04]\x94h\x00a.",
    "a deep pickle": b"\x80\x04N" + b"\x85" * 5000 + b".",
    "a long bytearray": b"\x80\x05\x96" + struct.pack("<Q", 2**40) + b".",
    "a long key": pickle.dumps({"k" * 5000: 1}),
    "a huge integer": pickle.dumps(2**2000),
    "an empty array of many rows": pickles.dumps(Array("<f4", (2**40, 0), b"")),
    "an array without its bytes": pickles.dumps(Array("|u1", (3,), b"abc")).replace(
        b"K\x03", b"J\xff\xff\xff\x7f"
    ),
    "an array of objects": pickles.dumps(Array("<f8", (1,), bytes(8))).replace(b"<f8", b"|O8"),
    "a long packed list": b"\xdd\xff\xff\xff\xff",
    "a long packed string": b"\xdb\xff\xff\xff\xffabc",
    "deep MessagePack": b"\x91" * 5000 + b"\0",
    "a packed list as a key": b"\x81\x90\0",
    "deep JSON": b"[" * 200_000,
}


@pytest.mark.parametrize("case", GREEDY)
def test_a_small_frame_cannot_claim_much(case):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            frames.decode(GREEDY[case])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_far_memo_slot_costs_nothing():
    assert pickles.loads(b"\x80\x04Nr\xff\xff\xff\xff.") is None


def test_a_replay_may_share_one_long_prompt():
    prompt = list(range(8000))
    assert (
        len(
            pickles.loads(
                pickle.dumps([{"request_id": "a" * 40, "ids": prompt, "n": n} for n in range(500)])
            )
        )
        == 500
    )


DOUBLING = b"Nq\x00" + b"h\x00\x86q\x00" * 22  # each tuple holds the one before it twice


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (
            b"cfastdeploy.worker.output\nLogprob\n" + DOUBLING + b"N\x86\x85\x85R.",
            "malformed",
        ),  # as a key to hash
        (b"cnumpy\nndarray\n()" + DOUBLING + b"NNNtR.", "must be a string"),  # as a dtype to print
    ],
    ids=["key", "dtype"],
)
def test_a_stand_in_does_not_walk_its_arguments(data, cause):
    with pytest.raises(ValueError, match=cause):
        pickles.loads(b"\x80\x04" + data)
