"""Seeded properties of the decoders."""

import json
import random

import pytest

from fdcomm import ConfigError, InvalidRequest, Output, Request
from fdcomm.rows import output_of, row_of
from fdcomm.transport import trace, wire
from fdcomm.transport.addresses import channel_of, parse_endpoint

from .test_rules import Bench

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    "",
    "x#1",
    "\ud800\n",
    "x" * 400,
    [],
    [[]],
    [1],
    ["k#1"],
    {},
    {"k#1": [0]},
]


def any_text(dice):
    return "".join(dice.choice('a "\\\n\0é✅😀\ud800]},') for _ in range(dice.randrange(6)))


def any_json(dice, depth=3):
    kind = dice.randrange(5 if depth else 3)
    if kind < 3:
        return [any_text(dice), dice.randrange(-9, 2**65), dice.choice([None, True, 0.25])][kind]
    items = [any_json(dice, depth - 1) for _ in range(dice.randrange(3))]
    return items if kind == 3 else {any_text(dice): item for item in items}


def test_any_output_survives_the_wire():
    dice = random.Random(1)
    for _ in range(2000):
        parts = {
            "finish_reason": "stop",
            "reasoning": any_text(dice),
            "embedding": [dice.random()],
            "logprobs": [{"token": any_text(dice), "logprob": -dice.random(), "top": []}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 2},
            "extra": any_json(dice),
        }
        ids = [dice.randrange(2**40) for _ in range(dice.randrange(3))]
        output = Output(
            "r",
            any_text(dice),
            ids,
            **{name: part for name, part in parts.items() if dice.random() < 0.2},
        )
        encoded = wire.encode_row(row_of(output))
        assert encoded.isascii()
        assert output_of(wire.decode_row(encoded), "r") == output


def test_any_request_survives_the_wire():
    dice = random.Random(2)
    for _ in range(500):
        fields = {
            "max_tokens": dice.choice([None, 0, 9]),
            "temperature": dice.choice([0, 1, 0.5]),
            "k": any_json(dice),
        }
        request = Request.of(
            dice.choice([any_text(dice), [0, 7]]), {**fields, "stop": any_text(dice)}
        )
        assert (
            wire.decode_request(request.id, json.loads(wire.to_json(wire.encode_request(request))))
            == request
        )


def valid_messages(epoch):
    header = {"v": 1, "from": "a", "n": 0, "mode": "per-worker", "epoch": epoch, "drop": []}
    request = {
        "prompt": "p",
        "prompt_token_ids": [1],
        "messages": [{}],
        "stop": ["s"],
        "options": {},
        "top_p": 1,
    }
    return [
        {
            **header,
            "type": "submit",
            "stream": "k#1",
            "limit": 5,
            "request": request,
            "keep": True,
            "meta": 1,
        },
        {**header, "type": "submit", "stream": "x#1", "limit": 5, "request": request},
        {**header, "type": "control", "stream": "c#1", "limit": 1, "name": "n", "args": {}},
        {
            **header,
            "type": "sync",
            "want": {"k#1": [0, 5], "x#1": [3, 1], "k#2": [9, 9]},
            "redo": ["x#1"],
            "attach": ["k#2"],
        },
        {**header, "type": "attach", "stream": "k#3", "start": 1, "limit": 5},
        {**header, "type": "bye"},
    ]


def damage(dice, value):
    """Replace or remove one part of a JSON value."""
    if not isinstance(value, (dict, list)) or not value or dice.random() < 0.05:
        return dice.choice(ODD_VALUES)
    value, key = (
        value.copy(),
        dice.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    if dice.random() < 0.2:
        del value[key]
    else:
        value[key] = damage(dice, value[key])
    return value


def test_a_damaged_message_is_rejected_or_handled_and_never_breaks_the_engine():
    dice = random.Random(3)
    rejected = 0
    handled = 0
    for _ in range(200):
        bench = Bench(aggregate=True)
        for n in range(30):
            frame = json.dumps(
                damage(dice, {**dice.choice(valid_messages(bench.engine.epoch)), "n": n})
            ).encode()
            if dice.random() < 0.1:
                frame = frame[: dice.randrange(len(frame))] + bytes([dice.randrange(256)])
            assert trace.describe(frame).isprintable()
            try:
                bench.engine.handle(wire.decode(frame, wire.UP), frame, n)
                handled += 1
            except wire.BadMessage:
                rejected += 1
            bench.publish([Output(name, "t") for name in bench.cache.logs], n)
            bench.engine.flush(n)
        logs_size = sum(log.size for log in bench.cache.logs.values())
        assert bench.cache.size == logs_size
    assert min(rejected, handled) > 1000


@pytest.mark.parametrize(
    "frame",
    [b"", b"\xff", b"[" * 200_000, b"null", b'{"v":1,"type":[]}', b'{"v":1,"type":NaN}'],
    ids=len,
)
def test_garbage_is_a_bad_message(frame):
    for types in (wire.UP, wire.DOWN):
        with pytest.raises(wire.BadMessage):
            wire.decode(frame, types)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1},
        {"max_tokens": True},
        {"temperature": "hot"},
        {"temperature": float("nan")},
        {"top_p": 2},
    ]
    + [
        {"seed": 1.5},
        {"stop": [1]},
        {"stop": ["x"] * 65},
        {"logprobs": 21},
        {"id": ""},
        {"messages": ["hi"]},
    ]
    + [{"deep": json.loads("[" * 70 + "]" * 70)}],
    ids=lambda fields: str(fields)[:30],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(InvalidRequest) as caught:
        Request.of("p", fields)
    assert [caught.value.param] == list(fields)


def test_one_address_names_every_channel():
    channels = ("requests", "results", "nodes")
    assert [str(channel_of("tcp://[::1]:7000", name)) for name in channels] == [
        f"tcp://[::1]:700{n}" for n in range(3)
    ]
    assert [str(channel_of("ipc:///a/b", name)) for name in channels] == [
        f"ipc:///a/b.{name}" for name in channels
    ]
    assert parse_endpoint("tcp://*:*") == ("", "0.0.0.0", 0)


@pytest.mark.parametrize(
    "address",
    [
        "",
        "nonsense",
        "http://h:1",
        "tcp://h",
        "tcp://h:0",
        "tcp://h:65535",
        "tcp://h:x",
        "ipc://",
        "ipc://a\0",
        None,
    ]
    + ["ipc:///" + "x" * 100],
)
def test_a_bad_address_is_named(address):
    with pytest.raises(ConfigError, match="bad address"):
        channel_of(address, "requests")
