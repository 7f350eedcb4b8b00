"""Every bound on a queue, a cache or a wait, with its unit and its reason.

The fields of `Limits` are keyword arguments of the classes that use them, and flags of the
commands. The constants below them are fixed.
"""

from __future__ import annotations

from dataclasses import Field, dataclass, field, fields
from typing import Any

from .errors import ConfigError

KIB = 1024
MIB = 1024 * KIB


def _limit(default: float, used_by: str, meaning: str) -> Any:
    return field(default=default, metadata={"used_by": used_by.split(), "meaning": meaning})


@dataclass(frozen=True)
class Limits:
    grace: float = _limit(
        2.0, "engine client", "seconds a link may be down before its requests fail"
    )
    message_bytes: int = _limit(32 * MIB, "engine client", "bytes in one request or one output")
    sync_interval: float = _limit(
        0.25, "engine client", "seconds between ticks, which check timers and may sync"
    )

    lease: float = _limit(30.0, "engine", "seconds a silent client keeps its requests running")
    result_ttl: float = _limit(86400.0, "engine", "seconds a kept result stays after its end")
    store_bytes: int = _limit(4096 * MIB, "engine", "bytes of kept work in the store")
    cache_bytes: int = _limit(
        256 * MIB, "engine", "bytes of queued requests and unread or kept outputs"
    )
    max_clients: int = _limit(
        512, "engine", "result connections at once; libzmq allows 1,023 sockets"
    )

    connect_timeout: float = _limit(5.0, "client", "seconds the first call waits for an engine")
    stall_timeout: float = _limit(
        300.0, "client", "seconds without progress before a request fails"
    )
    window: int = _limit(256, "client", "outputs of one request sent ahead of its reader")

    max_concurrency: int = _limit(1024, "http", "API calls served at once, by all workers")
    max_waiting_time: float = _limit(
        60.0, "http", "seconds a call waits for its turn; 0 refuses at once, negative never does"
    )
    max_choices: int = _limit(2048, "http", "choices or inputs in one call")
    max_resumable_choices: int = _limit(
        16, "http", "choices in a resumable call; each event id lists them"
    )
    max_connections: int = _limit(4096, "http", "open HTTP connections in a worker")
    body_bytes: int = _limit(16 * MIB, "http", "bytes in a request body")
    header_bytes: int = _limit(64 * KIB, "http", "bytes in a request line and its headers")
    reply_bytes: int = _limit(
        256 * MIB, "http", "bytes of memory for a whole reply, or for a response's text"
    )
    request_timeout: float = _limit(30.0, "http", "seconds for a whole HTTP request to arrive")
    idle_timeout: float = _limit(
        75.0, "http", "seconds a connection may idle; proxies often wait 60"
    )
    write_timeout: float = _limit(300.0, "http", "seconds an HTTP client may go without reading")

    drain_timeout: float = _limit(
        10.0, "engine http", "seconds open requests get to finish after SIGTERM"
    )

    total_timeout: float = _limit(0.0, "client", "seconds for a whole request; 0 is no limit")
    bodies_bytes: int = _limit(
        128 * MIB, "http", "bytes of all the bodies that a worker is reading or that wait"
    )
    body_values: int = _limit(2_000_000, "http", "JSON values in a request body")

    def __post_init__(self) -> None:
        for limit in fields(self):
            _check(limit, getattr(self, limit.name))

    @classmethod
    def of(cls, given: dict[str, Any]) -> Limits:
        unknown = given.keys() - {limit.name for limit in fields(cls)}
        if unknown:
            raise ConfigError(f"there is no argument or limit named {min(unknown)!r}")
        if given.get("total_timeout", 0) is None:
            given = {**given, "total_timeout": 0}
        return cls(**given)


def _check(limit: Field[Any], value: Any) -> None:
    kinds = (int,) if limit.type == "int" else (int, float)
    if type(value) not in kinds or not abs(value) < 2**63:
        raise ConfigError(f"{limit.name} must be a finite {limit.type}, not {value!r}")
    if limit.type == "float" and value > LONGEST_TIME:
        raise ConfigError(f"{limit.name} must be at most 10 days, not {value!r} s")
    may_be_negative = limit.name == "max_waiting_time"
    may_be_zero = limit.name in ("grace", "result_ttl", "drain_timeout", "total_timeout")
    if not (value > 0 or may_be_negative or (value == 0 and may_be_zero)):
        raise ConfigError(f"{limit.name} must be above zero, not {value!r}")


BATCH_BYTES = 256 * KIB  # outputs in one message, so that a replay doesn't hold up live tokens
UNSYNCED_BYTES = 512 * KIB  # outputs that a connection takes before its next tick syncs
FRAME_MESSAGES = 64  # a client's messages in one frame
PIECE_BYTES = 32 * KIB  # a longer message travels in pieces, so that a slow link shows life
HEADROOM_BYTES = 4 * MIB  # above message_bytes, for the envelope and for long syncs
META_BYTES = 16 * KIB  # the meta of a kept request, which travels in statuses
REMEMBERED_IDS = 16384  # tombstones, and cancellations that the engine hasn't collected
RUNNING_COMMANDS = 16  # the user's control handlers at once; each has a thread
FAILING_AFTER = 20  # calls that raised in the engine, with no output between, before it is failing
FAILING_FOR = 30.0  # seconds for which it then counts as failing, from the latest of them
LONGEST_TIME = 864_000.0  # 10 days, for any limit in seconds: poll() counts 31 bits of ms
ID_CHARS = 256
JSON_DEPTH = 64  # far below the recursion limit, so what one side encodes the other can decode
STOP_STRINGS = 64
STOP_CHARS = 256  # text that may begin a stop string is held back and searched at every token
