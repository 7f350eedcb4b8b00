import contextlib

import pytest

pytest.register_assert_rewrite("tests.web.rig")

from fdcomm.engine.ngram import NgramEngine  # noqa: E402

from .rig import ScriptedEngine, endpoint, started, take_server_settings, under_wsgi  # noqa: E402

CORPUS = (
    "the cat sat on the mat and the dog sat on the cat .\n\nthe dog ran to the mat .\n\na cat ran ."
)


@pytest.fixture(scope="module")
def _scripted():
    with started(ScriptedEngine()) as engine:
        yield engine


@pytest.fixture(scope="module")
def _web(_scripted):
    with endpoint(_scripted.address) as web:
        yield web


@pytest.fixture
def scripted(_scripted):
    """Every test that uses it also shows that it leaves no work running."""
    _scripted.seen.clear()
    _scripted.gates.clear()
    yield _scripted
    _scripted.wait_running(0)


@pytest.fixture
def web(_web, scripted):
    """A shared endpoint with the default settings, in front of the scripted engine."""
    return _web


@pytest.fixture
def start(scripted):
    """Starts an endpoint of the test's own in front of the scripted engine."""
    with contextlib.ExitStack() as stack:

        def start_endpoint(*arguments, **settings):
            return stack.enter_context(endpoint(scripted.address, *arguments, **settings))

        yield start_endpoint


@pytest.fixture(params=["WebServer", "WsgiApp"])
def start_either(request, start):
    """As `start`, for what must hold under our own server and under WSGI alike."""
    if request.param == "WebServer":
        yield start
        return
    with contextlib.ExitStack() as stack:

        def start_site(*arguments, **settings):
            for_site = take_server_settings(settings)
            pipeline = start(*arguments, **settings).pipeline
            return stack.enter_context(under_wsgi(pipeline, **for_site))

        yield start_site


@pytest.fixture(scope="module")
def ngram():
    with started(NgramEngine(CORPUS)) as engine, endpoint(engine.address) as web:
        web.engine = engine
        yield web


@pytest.fixture
def quick_looks(monkeypatch):
    """A disconnect is looked for every 20 ms, not every second."""
    for module in ("admission", "reply"):
        monkeypatch.setattr(f"fdcomm.web.{module}.LOOK_INTERVAL", 0.02)
