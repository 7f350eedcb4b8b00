import os

import pytest

# Before anything is imported: only the model hub may be contacted, and only for models.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    OPENAI_API_KEY="unused",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # several processes share the cores

from ..engine.rig import over_http  # noqa: E402
from .models import CHAT, SMALL, Reference, load  # noqa: E402


@pytest.fixture(scope="session")
def small_reference():
    return Reference(SMALL)


@pytest.fixture(scope="session")
def chat_reference():
    return Reference(CHAT)


@pytest.fixture(scope="session")
def small_server():
    with over_http(load(SMALL)) as http:
        yield http


@pytest.fixture(scope="session")
def chat_server():
    with over_http(load(CHAT)) as http:
        yield http
