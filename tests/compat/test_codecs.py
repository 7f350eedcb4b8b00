import contextlib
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
    if depth == 0 or dice.random() < 0.4:
        return random_scalar(dice)
    items = [random_value(dice, depth - 1) for _ in range(dice.choice([0, 1, 2, 3, 16]))]
    if dice.random() < 0.5:
        return items
    return {dice.choice([at, str(at)]): item for at, item in enumerate(items)}


def random_scalar(dice):
    length = 65536 if dice.random() < 0.002 else dice.choice([0, 1, 3, 15, 16, 31, 32, 255, 256])
    integer = dice.choice([*EDGES, 2**64 - 1, -(2**63)])
    text = dice.choice("aé€😀") * length
    data = bytes([dice.randrange(256)]) * length
    return dice.choice([None, True, False, integer, dice.uniform(-1e9, 1e9), text, data])


SMALL_VALUES = [random_value(random.Random(seed)) for seed in range(60)]
VALUES = [*SMALL_VALUES, [0] * 65536, dict.fromkeys(range(65536)), "a" * 65536, b"a" * 65536]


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


@pytest.mark.parametrize(
    ("write", "read"),
    [(packing.pack, packing.unpack), (pickles.dumps, pickles.loads), (pickle.dumps, pickles.loads)],
    ids=["messagepack", "our pickle", "their pickle"],
)
def test_a_value_is_read_back_whole_or_not_at_all(write, read):
    dice = random.Random(1)
    for value in SMALL_VALUES:
        data = write(value)
        assert repr(read(data)) == repr(value)
        for cut in (dice.randrange(len(data)), len(data) - 1):
            with pytest.raises(ValueError):
                read(data[:cut])


def test_random_bytes_are_read_as_the_msgpack_package_reads_them_or_refused():
    msgpack = pytest.importorskip("msgpack")
    dice = random.Random(1)
    likely = [0, 1, 2, 0x41, 0x81, 0x82, 0x91, 0x92, 0xA1, *range(0xC0, 0xE1)]
    accepted = 0
    for _ in range(20_000):
        data = bytes(dice.choices(likely, k=dice.randint(1, 6)))
        try:
            ours = packing.unpack(data)
        except ValueError:
            continue
        accepted += 1
        assert repr(ours) == repr(msgpack.unpackb(data, strict_map_key=False)), data
    assert accepted > 1000


# Every instruction that builds plain data, with its argument if it has one.
INSTRUCTIONS = [
    *(bytes([code]) for code in b"N\x88\x89)]]}}aes(((ut\x85\x86\x87\x94"),
    *(b"K\7", b"M\1\2", b"J\xff\xff\xff\xff", b"\x8a\1\x80", b"G" + bytes(8)),
    *(b"\x8c\1a", b"X\1\0\0\0b", b"C\1c", b"B\1\0\0\0d"),
    *(b"q\0", b"q\1", b"r\0\0\0\0", b"h\0", b"h\1", b"j\0\0\0\0"),
]


def test_a_random_program_gives_what_the_pickle_module_gives_or_is_refused():
    dice = random.Random(1)
    agreed = 0
    for _ in range(20_000):
        program = b"\x80\4" + b"".join(dice.choices(INSTRUCTIONS, k=dice.randint(1, 8))) + b"."
        try:
            ours = pickles.loads(program)
            theirs = pickle.loads(program)
        except ValueError:
            continue
        except pickle.UnpicklingError as error:
            assert "MARK" in str(error), program  # it also minds a mark that is left over
            continue
        agreed += 1
        assert repr(ours) == repr(theirs), program
    assert agreed > 2000


def test_random_calls_of_the_stand_ins_raise_value_error_and_nothing_else():
    dice = random.Random(1)
    names = [b"c%s\n%s\n" % tuple(name.encode().rsplit(b".", 1)) for name in pickles._STAND_INS]
    dtype = b"cnumpy\ndtype\n\x8c\2u1\x85R"
    arguments = [dtype, b"C\2ab", b"K\2\x85", b"K\0\x85", b")", b"N", b"}", b"\x8c\1F", b"K\0"]
    accepted = 0
    for _ in range(5000):
        call = b"(" + b"".join(dice.choices(arguments, k=dice.randrange(6))) + b"t"
        state = b"(" + b"".join(dice.choices(arguments, k=5)) + b"tb"
        program = dice.choice(names) + call + b"R" + dice.choice([b"", state]) + b"."
        with contextlib.suppress(ValueError):
            pickles.loads(program)
            accepted += 1
    assert accepted > 100


def test_arrays_named_tuples_and_dataclasses_are_packed_as_lists_and_dicts():
    array = Array("<i2", (2, 2), struct.pack("<4h", 1, 2, 3, -4))
    pair = namedtuple("Pair", "a b")(1, 2)
    box = dataclasses.make_dataclass("Box", ["inside"])(array)
    rows = [[1, 2], [3, -4]]
    assert packing.unpack(packing.pack([array, pair, box])) == [rows, [1, 2], {"inside": rows}]
    with pytest.raises(TypeError, match="object"):
        packing.pack(object())


def test_a_damaged_frame_raises_value_error_and_nothing_else():
    dice = random.Random(1)
    refused = 0
    names = ("per-step", "logprobs-per-query", "request-pickle", "request-json")
    for frame in [recorded(name)[0][-1] for name in names] * 1000:
        length = len(frame) if dice.random() < 0.9 else dice.randrange(1, len(frame))
        damaged = bytearray(frame[:length])
        for _ in range(dice.randint(1, 3)):
            damaged[dice.randrange(length)] = dice.randrange(256)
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


THREE_BYTES = pickles.dumps(Array("|u1", (3,), b"abc"))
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
    "an array without its bytes": THREE_BYTES.replace(b"K\x03", b"J\xff\xff\xff\x7f"),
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
    results = [{"request_id": "a" * 40, "ids": prompt, "n": n} for n in range(500)]
    assert len(pickles.loads(pickle.dumps(results))) == 500


DOUBLING = b"Nq\x00" + b"h\x00\x86q\x00" * 22  # each tuple holds the one before it twice


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"cfastdeploy.worker.output\nLogprob\n" + DOUBLING + b"N\x86\x85\x85R.", "malformed"),
        (b"cnumpy\nndarray\n()" + DOUBLING + b"NNNtR.", "must be a string"),
    ],
    ids=["a key to hash", "a dtype to print"],
)
def test_a_stand_in_does_not_walk_its_arguments(data, cause):
    with pytest.raises(ValueError, match=cause):
        pickles.loads(b"\x80\x04" + data)
