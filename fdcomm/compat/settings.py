"""An end's settings. With FastDeploy's environment variables, they give its mode and endpoints."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, fields
from typing import Any, Callable, NamedTuple, Sequence

from ..errors import ConfigError
from ..limits import Limits
from ..messages import is_integer, is_list_of
from ..transport.addresses import Endpoint, parse_endpoint
from ..transport.modes import check_mode
from ..transport.trace import Trace

CHOICES = {"codec": ("json", "msgpack", "pickle"), "request_codec": ("json", "pickle")}
LARGEST = 2**31  # of a count of tokens

# What a setting must be, unless it has its default.
_RULES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "tokenizer": ("an object with encode and decode", lambda value: value.encode and value.decode),
    "abort_status": ("a whole number or None", lambda value: value is None or is_integer(value, 0)),
    "codec": ("json, msgpack or pickle", lambda value: value in CHOICES["codec"]),
    "request_codec": ("json or pickle", lambda value: value in CHOICES["request_codec"]),
    "id_separator": ("1 to 16 visible ASCII characters", re.compile(r"[!-~]{1,16}").fullmatch),
    "connections": ("from 1 to 256", lambda value: is_integer(value, 1, 256)),
    "max_model_len": (f"from 1 to {LARGEST}", lambda value: is_integer(value, 1, LARGEST)),
    "eos_token_ids": ("a list of token ids", lambda ids: is_list_of([*ids], int) and min(ids) >= 0),
}


@dataclass
class Settings:
    """Each is an argument and a flag. As with the limits, one set serves both ends."""

    tokenizer: Any = None
    abort_status: int | None = 5  # RequestStatus.ABORT in FastDeploy's late revisions
    result_port: int | None = None
    control_port: int | None = None
    trace: Trace | None = None
    # The engine's
    codec: str = "pickle"
    aggregate: bool | None = None
    insecure: bool = False
    # The client's
    request_codec: str = "json"
    envelope: bool = False
    id_separator: str = "_"
    connections: int = 2
    max_model_len: int | None = None
    eos_token_ids: Sequence[int] | None = None
    guided_decoding: bool = False

    def __post_init__(self) -> None:
        for name, (what, holds) in _RULES.items():
            value = getattr(self, name)
            with contextlib.suppress(TypeError, AttributeError):
                if value is getattr(Settings, name) or holds(value):
                    continue
            raise ConfigError(f"{name} must be {what}, not {value!r:.100}")

        length = self.max_model_len or getattr(self.tokenizer, "model_max_length", None)
        # A Hugging Face tokenizer that knows no limit gives 10**30.
        self.max_model_len = length if is_integer(length, 1, LARGEST) else None
        ids = self.eos_token_ids or getattr(self.tokenizer, "eos_token_id", None)
        self.eos_token_ids = [ids] if isinstance(ids, int) else list(ids or ())


def read_arguments(
    address: str | int, mode: str | None, given: dict[str, Any]
) -> tuple[Layout, Settings, Limits]:
    check_no_secret()
    names = given.keys() & {field.name for field in fields(Settings)}
    settings = Settings(**{name: given[name] for name in names})
    limits = Limits.of({name: given[name] for name in given.keys() - names})
    return layout_of(address, mode, settings), settings, limits


class Layout(NamedTuple):
    address: str
    mode: str
    requests: Endpoint
    results: Endpoint  # the engine's ROUTER, which per-worker mode doesn't have
    control: Endpoint | None = None  # only per-step mode has this

    def worker(self, pid: int) -> Endpoint:
        return parse_endpoint(f"ipc:///dev/shm/response_{self.address}_w{pid}.pull")


def layout_of(address: str | int, mode: str | None, settings: Settings) -> Layout:
    address = str(address)
    is_tcp = address.startswith("tcp://")
    is_name = re.fullmatch(r"[\w.-]{1,64}", address, re.ASCII)
    mode = check_mode(mode or _default_mode(is_tcp))
    if is_tcp and mode == "per-step":
        return Layout(address, mode, *_ports_of(address, settings))
    if is_name and mode != "per-step":
        requests = Endpoint(path=f"/dev/shm/{address}.socket")
        results = Endpoint(path=f"/dev/shm/router_{address}.ipc")
        return Layout(address, mode, requests, results)
    raise ConfigError(
        f"bad address {address!r:.200} for {mode} mode: FastDeploy uses tcp://HOST:PORT for "
        "per-step (FD_ENABLE_INTERNAL_ADAPTER), and a bare name of its files in /dev/shm for the "
        "others"
    )


def _default_mode(is_tcp: bool) -> str:
    if is_tcp or variable("FD_ENABLE_INTERNAL_ADAPTER"):
        return "per-step"
    return "per-query" if variable("ZMQ_SEND_BATCH_DATA") == 0 else "per-worker"


def _ports_of(address: str, settings: Settings) -> list[Endpoint]:
    """The endpoints of requests, results and control."""
    if not re.search(r":[0-9*]+$", address) and (port := _port("FD_ZMQ_RECV_REQUEST_SERVER_PORT")):
        address = f"{address}:{port}"
    requests = parse_endpoint(address)
    ports = [
        requests.port,
        settings.result_port or _port("FD_ZMQ_SEND_RESPONSE_SERVER_PORT") or requests.port + 1,
        settings.control_port or _port("FD_ZMQ_CONTROL_CMD_SERVER_PORT") or requests.port + 2,
    ]
    if not all(is_integer(port, 1, 65535) for port in ports) or len(set(ports)) < 3:
        raise ConfigError(
            f"requests, results and control need three different ports from 1 to 65535, not {ports}"
        )
    return [requests._replace(port=port) for port in ports]


def variable(name: str) -> int | None:
    """Of a list with a value for each data-parallel rank, the first."""
    text = os.environ.get(name, "").partition(",")[0].strip()
    if text and not re.fullmatch(r"[0-9]{1,9}", text):
        raise ConfigError(f"{name} must be a whole number, not {text!r:.40}")
    return int(text) if text else None


def _port(name: str) -> int | None:
    return variable(name) or variable(name + "S")


def check_no_secret() -> None:
    if os.environ.get("FDCOMM_SECRET"):
        raise ConfigError(
            "FDCOMM_SECRET is set, but FastDeploy's wire has no secret and would run in clear: "
            "unset it for this program, or use the native dialect"
        )
