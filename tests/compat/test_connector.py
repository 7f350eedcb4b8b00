import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

import fdcomm
from fdcomm.compat import Array, Connector

from ..support import PATIENCE, free_port, in_background
from .support import RECORDED_ID, disaggregated, recorded

ANY_PORT = "tcp://127.0.0.1:*"


def test_recorded_prefill_and_decode_messages_arrive_in_order(sockets):
    with Connector(ANY_PORT) as node:
        dealer = sockets.connect(zmq.DEALER, f"tcp://127.0.0.1:{node.port}")
        [prefill] = recorded("prefill")
        [decode] = recorded("decode")
        [late_grant] = recorded("cache_sync")
        ignored = [[b"junk"], [pickle.dumps(range(3))], prefill[:1], late_grant]
        for message in (*ignored, prefill, decode):
            dealer.send_multipart(message)
        first_kind, request = node.receive(PATIENCE)
        second_kind, result = node.receive(PATIENCE)
        assert node.receive(0) is None
    assert [first_kind, second_kind] == ["prefill", "decode"]
    assert len(prefill) == 2, "the array must travel in a frame of its own"
    assert request["multimodal_inputs"]["images"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert request["disaggregate_info"]["role"] == "decode"
    assert result["outputs"]["token_ids"] == [72]


def test_a_recorded_grant_ends_the_reservation(sockets):
    port = free_port()
    router = sockets.bind(zmq.ROUTER, f"tcp://127.0.0.1:{port}")
    with Connector(ANY_PORT) as node:
        request = disaggregated(RECORDED_ID, node.port, port)
        blocks = in_background(node.reserve, request)
        info = {**request["disaggregate_info"], "role": "decode"}
        expected = {"type": "prefill", "payload": [{**request, "disaggregate_info": info}]}
        assert pickle.loads(router.recv_multipart()[1]) == expected
        dealer = sockets.connect(zmq.DEALER, f"tcp://127.0.0.1:{node.port}")
        dealer.send_multipart(recorded("cache_sync")[0])
        assert blocks.result(PATIENCE) == [7, 8]


def test_concurrent_reservations_keep_their_own_arrays_and_answers():
    def reserve(number):
        request = disaggregated(str(number), prefill.port, decode.port)
        return prefill.reserve({**request, "image": Array("|u1", (1000,), bytes([number]) * 1000)})

    pool = ThreadPoolExecutor(8)
    with pool, Connector(ANY_PORT) as prefill, Connector(ANY_PORT) as decode:
        refused, *granted = [pool.submit(reserve, number) for number in range(40)]
        for _ in range(40):
            _, request = decode.receive(PATIENCE)
            if request["request_id"] == "0":
                decode.refuse(request, "no room")
            else:
                decode.grant(request, set(request["image"].buffer))
        assert [each.result(PATIENCE) for each in granted] == [[number] for number in range(1, 40)]
        with pytest.raises(fdcomm.Overloaded, match="no room"):
            refused.result(PATIENCE)


def test_a_timeout_may_be_infinite():
    with Connector(ANY_PORT) as prefill, Connector(ANY_PORT) as decode:
        request = disaggregated("a", prefill.port, decode.port)
        blocks = in_background(prefill.reserve, request, math.inf)
        decode.grant(decode.receive(math.inf)[1], [7])
        assert blocks.result(PATIENCE) == [7]


def test_no_wait_is_endless():
    with Connector(ANY_PORT) as node, Connector(ANY_PORT, connect_timeout=0.05) as hasty:
        with pytest.raises(fdcomm.Unavailable):
            hasty.reserve(disaggregated("a", hasty.port, free_port()))
        with pytest.raises(fdcomm.Timeout):
            node.reserve(disaggregated("a", node.port, hasty.port), timeout=0.05)
        with pytest.raises(fdcomm.InvalidRequest, match="decode_ip"):
            node.reserve({"request_id": "a"})
    with pytest.raises(fdcomm.Closed):
        node.receive()
