"""Threads. Each check runs on one thread, and looks at the lock wherever another could cut in."""

import types

from .checking import Failure, check, expect, require
from .fakes import Guarded, Idle
from .rigs import ClientRig, EngineRig, endless


@check("the-receiving-thread")
def receiving(minifd):
    """receive_forever waits without the lock, and handles each frame with it."""
    rig = EngineRig(minifd)
    handled = []

    def handle_frame(frame):
        rig.lock.must_be_held("during handle_frame")
        handled.append(frame)

    rig.engine.handle_frame = handle_frame
    rig.engine.pull.incoming = [b"one", b"two"]
    with endless("receive_forever"):
        rig.engine.receive_forever()
    expect("the frames handled", handled, [b"one", b"two"])


class Stepper(EngineRig):
    """An engine with the requests "a" and "b", in which all that `step` calls watches the lock."""

    def __init__(self, minifd):
        super().__init__(minifd)
        self.minifd = minifd
        self.logs = {"a": self.new_log("a1 a2"), "b": self.new_log("b1")}
        self.engine.cache = Guarded("self.cache", self.lock, self.logs)
        self.engine.send_outputs = self.send_outputs
        self.rows_at_sends = []
        self.during_model = lambda: None
        minifd.run_model = self.run_model

    def new_log(self, prompt):
        log = self.minifd.Log(self.minifd.shout({"prompt": prompt}))
        append = log.append

        def guarded_append(row, now):
            self.lock.must_be_held("while a log is appended to")
            expect("the time that log.append is given, from self.clock()", now, self.clock())
            append(row, now)

        log.append = guarded_append
        return log

    def run_model(self, batch):
        self.lock.must_be_free("while the model runs")
        require(isinstance(batch, list), "the batch is a list of logs", repr(batch))
        for log in batch:
            require(log.ended_at is None, "only unfinished logs in the batch", "one had ended")
        self.during_model()
        return [next(log.model) for log in batch]

    def send_outputs(self):
        self.lock.must_be_held("during send_outputs")
        self.rows_at_sends.append(sum(len(log.rows) for log in self.logs.values()))

    def texts(self):
        return {name: [row[0] for row in log.rows] for name, log in self.logs.items()}


@check("the-step")
def stepping(minifd):
    """step adds a row to each unfinished log, and holds the lock for all but the model."""
    rig = Stepper(minifd)
    rig.engine.step()
    expect("the logs after one step", rig.texts(), {"a": ["A1 "], "b": ["B1 "]})
    rig.engine.step()
    expect("the logs after two steps", rig.texts(), {"a": ["A1 ", "A2 "], "b": ["B1 "]})
    rig.lock.must_be_free("when step returns")


@check("the-step")
def sending(minifd):
    """step calls send_outputs once, after appending, even if the batch is empty."""
    rig = Stepper(minifd)
    for _ in range(3):
        rig.engine.step()
    expect("the rows in the logs at each send, over three steps", rig.rows_at_sends, [2, 3, 3])


@check("the-step")
def changing_cache(minifd):
    """Each row reaches its own log, though the cache changes while the model runs."""
    rig = Stepper(minifd)

    def receiving_thread():
        rig.logs["c"] = rig.new_log("c1")
        with rig.lock:
            del rig.engine.cache["a"]
            rig.engine.cache["c"] = rig.logs["c"]

    rig.during_model = receiving_thread
    rig.engine.step()
    texts = rig.texts()
    expect("the log of b, after a was aborted in mid-step", texts["b"], ["B1 "])
    expect("the log of c, which came in mid-step", texts["c"], [])


@check("starting-both")
def running(minifd):
    """run starts the receiving thread, and then steps and tidies."""
    rig = EngineRig(minifd)
    events = []

    class Thread:
        def __init__(self, target=None, daemon=False, name=None, args=()):
            self.target = target
            self.daemon = daemon

        def start(self):
            require(self.target is receive_forever, "the target is receive_forever", "it is not")
            require(self.daemon, "a daemon thread", "one that would keep the process alive")
            events.append("start the thread")

    def receive_forever():
        raise Failure("receive_forever is the new thread's target", "the main thread called it")

    def step():
        rig.lock.must_be_free("when step is called")
        if events.count("step") == 2:
            raise Idle
        events.append("step")

    def tidy():
        rig.lock.must_be_held("during tidy")
        events.append("tidy")

    minifd.threading = types.SimpleNamespace(Thread=Thread)
    rig.engine.receive_forever = receive_forever
    rig.engine.step = step
    rig.engine.tidy = tidy
    with endless("run"):
        rig.engine.run()
    expect("what run does", events, ["start the thread", "step", "tidy", "step", "tidy"])


@check("many-threads-one-push")
def generating(minifd):
    """generate records the stream and submits it, under the lock."""
    rig = ClientRig(minifd)
    rig.client.streams = Guarded("self.streams", rig.lock)
    stream = rig.client.generate({"prompt": "hi"})
    require(isinstance(stream, minifd.Stream), "generate returns the Stream", repr(stream))
    rig.lock.must_be_free("when generate returns")
    expect("the keys of self.streams", list(rig.client.streams.keys()), [stream.key])
    sent = [(each["type"], each.get("request")) for each in rig.messages()]
    expect("the messages sent", sent, [("submit", {"prompt": "hi"})])
