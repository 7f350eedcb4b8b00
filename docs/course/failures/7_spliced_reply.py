"""The engine dies in mid-reply and another starts. The client repairs that as if it were loss."""

import tempfile

import zmq


def engine(address, reply, dies_after):
    """Send the reply's first words, each with its number. A model samples anew on each run."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as results:
        results.bind(address)
        words = reply.split()[:dies_after]
        for seq, word in enumerate(words):
            results.send_json([seq, word])
        for _ in words:
            on_output(*client.recv_json())


def on_output(seq, word):
    if seq == len(read):  # the sequence check of stage 6
        read.append(word)


read = []
with tempfile.TemporaryDirectory(dir="/tmp") as directory, zmq.Context() as clients_context:
    address = f"ipc://{directory}/results"
    with clients_context.socket(zmq.PULL) as client:
        client.connect(address)

        first = "Those mushrooms are deadly, so leave them"
        print(f"The first engine would say: {first}")
        engine(address, first, dies_after=3)
        print("It dies after 3 tokens. ZeroMQ connects to the next, which runs the request again.")

        second = "Shop mushrooms are safe to eat"
        print(f"The second engine says:     {second}")
        engine(address, second, dies_after=None)

print(f"The caller reads:           {' '.join(read)}")
