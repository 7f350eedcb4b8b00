"""A program under gevent or eventlet: python green_host.py LIBRARY WHEN ADDRESS

WHEN is "first" to patch before fdcomm is imported, or "late" to patch after a Client is made.
test_greenlets.py runs it, against an engine that it describes.
"""

import importlib
import io
import json
import os
import resource
import sys
import warnings

LIBRARY, WHEN, ADDRESS = sys.argv[1:]
warnings.simplefilter("ignore")  # eventlet says that it is deprecated


def patch():
    if LIBRARY == "gevent":
        importlib.import_module("gevent.monkey").patch_all()
    else:
        importlib.import_module("eventlet").monkey_patch()


if WHEN == "first":
    patch()
fdcomm = importlib.import_module("fdcomm")
client = fdcomm.Client(ADDRESS)
application = fdcomm.WsgiApp(fdcomm.Pipeline(client, max_concurrency=4))
if WHEN == "late":
    patch()
green = importlib.import_module(LIBRARY)


def counted(prompt, tokens):
    return "".join(f"{prompt}{number} " for number in range(tokens))


def read(prompt, tokens, **options):
    outputs = client.generate(prompt, max_tokens=tokens, **options)
    assert "".join(output.text for output in outputs) == counted(prompt, tokens)


def call_the_application(prompt, **fields):
    body = json.dumps({"prompt": prompt, "max_tokens": 5, **fields}).encode()
    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/v1/completions",
        "REMOTE_ADDR": "127.0.0.1",
        "HTTP_HOST": "localhost",
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
    }
    statuses = []
    reply = b"".join(application(environ, lambda status, *_: statuses.append(status)))
    assert statuses == ["200 OK"], reply
    assert f"{prompt}4 ".encode() in reply


def finish(greenlets):
    for each in greenlets:
        if LIBRARY == "gevent":
            each.get()
        else:
            each.wait()


def others_run_during(wait, expected):
    """The wait must end with that error, and let another greenlet run meanwhile."""
    ticks = []

    def tick():
        while True:
            green.sleep(0.001)
            ticks.append(None)

    ticker = green.spawn(tick)
    try:
        wait()
    except expected:
        assert len(ticks) >= 3, "the wait blocked every greenlet"
    else:
        raise AssertionError("the wait ended well")
    ticker.kill()


def waits_end_and_block_nobody():
    with fdcomm.Client(ADDRESS + "-absent", connect_timeout=0.3) as lonely:
        others_run_during(lambda: lonely.generate("x").wait(), fdcomm.Unavailable)
    client.check()
    others_run_during(lambda: client.generate("silent", timeout=0.3).wait(), fdcomm.Timeout)


def streams_run_side_by_side():
    finish([green.spawn(read, f"g{number}-", 300, together=20) for number in range(20)])


def calls_wait_for_their_slots():
    calls = []
    for number in range(12):
        stream = number % 2 == 0
        calls.append(green.spawn(call_the_application, f"w{number}-", stream=stream, together=4))
    finish(calls)


def the_librarys_own_timeout_aborts():
    try:
        with client.generate("silent") as stream, green.Timeout(0.05):
            stream.wait()
    except green.Timeout:
        pass
    while client.control("get_payload")["running"]:
        green.sleep(0.01)


def a_forked_child_has_its_own_replies():
    across = client.generate("across", max_tokens=300)
    pid = os.fork()
    if pid == 0:
        read("child", 30)
        os._exit(0)
    assert "".join(output.text for output in across) == counted("across", 300)
    assert os.waitpid(pid, 0)[1] == 0


def descriptors_may_have_high_numbers():
    """A busy worker has over 1,024, which is more than `select` can watch."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard))
    hoard = [os.dup(0) for _ in range(1100)]
    with fdcomm.Client(ADDRESS) as late:
        late.generate("high", max_tokens=2).wait()
    for descriptor in hoard:
        os.close(descriptor)


def closing_wakes_a_reader():
    stream = client.generate("silent")

    def close_soon():
        green.sleep(0.3)
        client.close()

    closer = green.spawn(close_soon)
    others_run_during(stream.wait, fdcomm.Closed)
    finish([closer])


for check in (
    waits_end_and_block_nobody,
    streams_run_side_by_side,
    calls_wait_for_their_slots,
    the_librarys_own_timeout_aborts,
    a_forked_child_has_its_own_replies,
    descriptors_may_have_high_numbers,
    closing_wakes_a_reader,
):
    print(check.__name__, flush=True)
    check()
print("all done")
