"""One node reads the prompt and makes the first token. Another takes over its state, and makes the rest."""

import contextlib
import threading

import lab

import fdcomm
from fdcomm.splitwise import Decode, Prefill, SplitNodes


class Speller(fdcomm.Engine):
    """Repeats the prompt, a letter at a time. Its "KV cache" is the letters that are left."""

    def __init__(self):
        self.left = {}
        self.paused = False

    def add(self, request):
        self.left[request.id] = bytearray(request.prompt.encode())

    def step(self):
        return (
            []
            if self.paused
            else [fdcomm.Output(name, chr(left.pop(0))) for name, left in self.left.items()]
        )

    def remove(self, request_id):
        del self.left[request_id]

    def export(self, request_id):
        return {}, [self.left[request_id]]

    def adopt(self, request, state, buffers):
        self.left[request.id] = bytearray(buffers[0])


@contextlib.contextmanager
def node(make_role, engine):
    """Yields the node's Server, and a Client of it. The node would usually have a process and a GPU to itself."""

    def trace(line):
        if "  ack  " not in line:
            lab.trace(
                line.replace("engine", make_role.name).replace("node -> node", "prefill -> decode")
            )

    with lab.address() as address, fdcomm.Server(address, trace=trace) as server:
        role = make_role(engine, server, block_size=2, trace=trace)
        runner = fdcomm.Runner(role, role)
        thread = threading.Thread(target=runner.run)
        thread.start()
        try:
            with fdcomm.Client(address, trace=trace) as client:
                with lab.hushed():
                    client.check()
                yield server, client
        finally:
            runner.stop()
            thread.join()
            role.close()


decoder = Speller()
decoder.paused = True  # so that the hand-off can be seen on its own

with node(Prefill, Speller()) as (prefill, to_prefill), node(Decode, decoder) as (
    decode,
    to_decode,
):
    lab.say("The front end has a client for each node, and submits the request to both.")
    stream = SplitNodes([to_prefill], [to_decode]).generate("abcd", id="a", max_tokens=3)
    first = next(stream).text
    lab.wait_until(lambda: prefill.metrics()["fdcomm_cache_bytes"] == 0)
    blocks = [server.metrics()["fdcomm_kv_blocks_used"] for server in (prefill, decode)]
    lab.say(
        f"The caller has {first!r}. Prefill now holds {blocks[0]} blocks, and decode {blocks[1]}."
    )

    decoder.paused = False
    rest = "".join(output.text for output in stream)
    lab.say(f"Decode made {rest!r} from the state that it was sent.")
    assert (first, rest, blocks, decode.metrics()["fdcomm_kv_blocks_used"]) == (
        "a",
        "bc",
        [0, 2],
        0,
    )

lab.finish(
    read={
        "splitwise/nodes.py:SplitNodes.generate": "the front end submits to both nodes, and reads from decode",
        "splitwise/prefill.py:Prefill._on_reserved": "prefill takes its own blocks, then asks for decode's",
        "splitwise/decode.py:Decode._on_reserved": "decode grants them",
        "splitwise/prefill.py:Prefill._hand_over": "the first token and the state go over",
        "splitwise/decode.py:Decode.add": "decode adopts the state",
    },
    exercise="Give the decode node kv_blocks=1. Which message carries the refusal, and what does the caller see? "
    "Why are the blocks reserved before the prompt is computed?",
)
