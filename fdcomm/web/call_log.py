"""One line in the log for each API call, with neither its prompt nor its whole id."""

from __future__ import annotations

import json
import logging
import time

from ..errors import Error
from ..messages import Usage, short_id
from .errors import Disconnected, describe

logger = logging.getLogger(__name__)

CALLER_ID_CHARS = 128


def log_call(
    what: str,
    status: int,
    call_id: str,
    caller_id: str | None,
    usage: Usage,
    began: float,
    error: Error | None,
) -> None:
    fields = [what, str(status), f"id={short_id(call_id)}"]
    if caller_id is not None:
        fields.append(f"caller_id={json.dumps(caller_id[:CALLER_ID_CHARS])}")
    fields.append(f"prompt_tokens={usage['prompt_tokens']}")
    fields.append(f"completion_tokens={usage['completion_tokens']}")
    fields.append(f"seconds={time.monotonic() - began:.3f}")
    if error is not None and status != 204:  # that one only stops an EventSource
        fields.append(f"error={_code(error)}")
    logger.info("%s", " ".join(fields))


def _code(error: Error) -> str:
    if isinstance(error, Disconnected):
        return "disconnected"
    code = str(describe(error)[1]["error"]["code"])
    return code if code.isidentifier() else json.dumps(code)  # an engine may have written it
