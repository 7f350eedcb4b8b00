"""The rules of a link, with both ends joined in memory."""

import json
import random

import pytest

import fdcomm
from fdcomm.limits import PIECE_BYTES
from fdcomm.splitwise import link
from fdcomm.splitwise.blocks import BlockPool
from fdcomm.splitwise.link import Inbox, Outbox, Transfer

MIB = 2**20


def add(outbox, request_id, *buffers, **body):
    transfer = Transfer("decode", request_id, body, buffers)
    outbox.add(transfer)
    return transfer.future


def drain(outbox):
    packets = []
    while frames := outbox.peek():
        outbox.sent()
        header, data = link.parts_of(frames)
        packets.append((json.loads(header), data))
    return packets


def deliver(outbox, inbox, packets):
    messages = [inbox.take(*packet) for packet in packets]
    outbox.on_ack(json.loads(inbox.ack()))
    return [message for message in messages if message]


def test_a_large_buffer_goes_in_chunks_within_a_window():
    outbox = Outbox()
    buffer = bytes(40 * MIB)
    add(outbox, "big", buffer)
    chunks = drain(outbox)[1:]
    assert 8 <= len(chunks) <= 16
    assert [(packet["offset"], len(data)) for packet, data in chunks] == [
        (n * MIB, MIB) for n in range(len(chunks))
    ]
    assert all(data.obj is buffer for _, data in chunks), "the buffer was copied"


def test_a_small_message_overtakes_a_large_one_of_another_request_only():
    outbox = Outbox()
    inbox = Inbox()
    arrived = []
    add(outbox, "big", bytes(40 * MIB), n=0)
    add(outbox, "big", n=1)
    add(outbox, "small", n=2)
    while packets := drain(outbox):
        arrived += deliver(outbox, inbox, packets)
    assert [message.body["n"] for message in arrived] == [2, 0, 1]


def test_only_a_few_large_transfers_are_under_way_at_once_and_small_ones_pass_them():
    outbox = Outbox()
    inbox = Inbox()
    arrived = []
    most = 0
    for n in range(10):
        add(outbox, str(n), bytes(6 * MIB))
    add(outbox, "small", b"x")
    while packets := drain(outbox):
        arrived += [message.request_id for message in deliver(outbox, inbox, packets)]
        most = max(most, len(inbox.partial))
    assert most == 4
    assert arrived == ["small", *"0123456789"]


@pytest.mark.parametrize("seed", range(20))
def test_every_message_arrives_once_and_in_order_over_breaking_connections(seed, monkeypatch):
    monkeypatch.setattr(link, "CHUNK_BYTES", 8)
    monkeypatch.setattr(link, "WINDOW_PACKETS", 7)
    dice = random.Random(seed)
    outbox = Outbox()
    inbox = Inbox()
    sent = {name: [] for name in "abcdefgh"}
    got = {name: [] for name in "abcdefgh"}
    futures = []
    for _ in range(60):
        name = dice.choice("abcdefgh")
        buffers = [
            bytes(dice.choices(range(256), k=dice.randrange(40))) for _ in range(dice.randrange(3))
        ]
        sent[name].append(buffers)
        futures.append(add(outbox, name, *buffers))
    while packets := drain(outbox):
        broken = dice.random() < 0.5
        for packet in (packet for packet in packets if not broken or dice.random() < 0.7):
            if message := inbox.take(*packet):
                got[message.request_id].append([bytes(buffer) for buffer in message.buffers])
        if not broken or dice.random() < 0.5:
            outbox.on_ack(json.loads(inbox.ack()))
        if broken:
            outbox.rewind()
    assert got == sent
    assert [future.result(0) for future in futures] == [None] * 60


def test_after_a_cut_packets_go_in_pieces_until_it_has_caught_up():
    outbox = Outbox()
    inbox = Inbox()
    buffer = b"\n" * MIB
    add(outbox, "r", buffer, prompt="a" * MIB)
    drain(outbox)
    outbox.rewind()
    assert max(map(len, outbox.peek())) <= PIECE_BYTES
    [message] = deliver(outbox, inbox, drain(outbox))
    assert (message.body, message.buffers) == ({"prompt": "a" * MIB}, [buffer])
    add(outbox, "r", buffer)
    _, (_, data) = drain(outbox)
    assert data.obj is buffer


def test_a_restarted_receiver_fails_the_transfer_that_it_missed_the_start_of_and_no_other():
    outbox = Outbox()
    inbox = Inbox()
    arrived = []
    broken = add(outbox, "big", bytes(20 * MIB))
    deliver(outbox, Inbox(), drain(outbox))
    whole = add(outbox, "small", b"x")
    while packets := drain(outbox):
        arrived += deliver(outbox, inbox, packets)
    assert [message.request_id for message in arrived] == ["small"]
    assert whole.result(0) is None
    with pytest.raises(fdcomm.Unavailable, match="beginning is lost"):
        broken.result(0)


def test_a_hole_fails_its_transfer():
    outbox = Outbox()
    future = add(outbox, "big", bytes(3 * MIB))
    packets = drain(outbox)
    packets[2][0]["offset"] += MIB
    assert deliver(outbox, Inbox(), packets) == []
    with pytest.raises(fdcomm.Unavailable, match="hole"):
        future.result(0)


def test_cancelling_frees_the_receivers_part_and_sends_no_more():
    outbox = Outbox()
    inbox = Inbox()
    begun = add(outbox, "big", bytes(40 * MIB))
    deliver(outbox, inbox, drain(outbox))
    assert inbox.partial
    assert begun.cancel()
    assert add(outbox, "unsent").cancel()
    packets = drain(outbox)
    assert [packet["type"] for packet, _ in packets] == ["cancel", "cancel"]
    assert deliver(outbox, inbox, packets) == []
    assert not inbox.partial
    assert not outbox.transfers()


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_never_gives_one_block_to_two_holders(seed):
    dice = random.Random(seed)
    pool = BlockPool(20, 4)
    holders = []
    for _ in range(500):
        count = dice.randint(1, 8)
        fits = sum(map(len, holders)) + count <= 20
        blocks = pool.take(count)
        assert (blocks is not None and len(blocks) == count) if fits else blocks is None
        holders += [blocks] if fits else []
        if dice.random() < 0.5 and holders:
            returned = holders.pop(dice.randrange(len(holders)))
            pool.give_back(returned)
            pool.give_back(returned)
        held = [block for blocks in holders for block in blocks]
        assert len(set(held)) == len(held) == pool.used
        assert set(held) <= set(range(20))
