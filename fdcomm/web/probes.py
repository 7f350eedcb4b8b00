"""What `/health` and `/metrics` learn from the engine.

Any thread may ask. The one thing kept, the engine's last samples, is replaced whole.
"""

from __future__ import annotations

from ..errors import Closed, Error, Timeout
from ..metrics import ENGINE_GAUGES, Samples
from ..transport.caller_side.client import Backend
from .errors import Refused

PROBE_WAIT = 1.0  # seconds that a probe waits for the engine


class Probes:
    def __init__(self) -> None:
        self._last_samples: Samples = {}

    def check_health(self, client: Backend) -> None:
        try:
            client.check(PROBE_WAIT)
        except Error as error:
            raise Refused(503, str(error), "unavailable") from None
        if client.vitals()["failing"]:
            raise Refused(503, "the engine has failed all its latest requests", "unavailable")

    def engine_metrics(self, client: Backend) -> Samples:
        """Every worker sees the same engines, so these are never summed over the workers."""
        try:
            samples = client.control("get_metrics", timeout=PROBE_WAIT)
        except Timeout:
            # It is in a long step. Its last gauges will do, but not its last counters: another
            # worker may have shown later ones.
            samples = {name: self._last_samples.get(name, 0) for name in ENGINE_GAUGES}
        except Error:
            samples = {}
        self._last_samples = samples
        try:
            engines_up = client.vitals()["up"]
        except Closed:
            engines_up = 0
        return {**dict.fromkeys(ENGINE_GAUGES, 0), **samples, "fdcomm_engines_up": engines_up}
