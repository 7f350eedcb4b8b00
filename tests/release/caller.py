"""A program written against the release, for either version: python caller.py ADDRESS"""

import sys

import fdcomm


def numbers_of(outputs):
    return [token for output in outputs for token in output.token_ids]


def was_aborted(client, request_id):
    try:
        client.attach(request_id).close()
    except fdcomm.Aborted:
        return True
    return False


def main(address):
    with fdcomm.Client(address) as client:
        outputs = list(client.generate("a", max_tokens=600))
        assert numbers_of(outputs) == list(range(600))
        assert outputs[-1].finish_reason == "length"
        assert outputs[-1].usage == {"prompt_tokens": 1, "completion_tokens": 600}
        kept = client.submit("kept", max_tokens=300, meta={"by": "меня"})
        endless = client.submit("endless")

    with fdcomm.Client(address) as client:
        stream = client.attach(kept, 7)
        assert stream.meta == {"by": "меня"}
        assert numbers_of(stream) == list(range(7, 300))
        assert client.control("get_payload")["running"] == 1
        assert client.abort(endless)
        assert was_aborted(client, endless)
        assert not client.abort("never submitted")
    print(fdcomm.__file__)


if __name__ == "__main__":
    main(sys.argv[1])
