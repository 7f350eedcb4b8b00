"""From an address and FastDeploy's environment variables to a mode and its endpoints."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple, Protocol, Sequence

from ..errors import ConfigError
from ..messages import is_integer
from ..transport.addresses import Endpoint, is_loopback, parse_endpoint
from ..transport.modes import mode_named

ABORT_STATUS = 5  # RequestStatus.ABORT in FastDeploy's late revisions; earlier ones have 4


class Tokenizer(Protocol):
    def encode(self, text: str, /) -> Sequence[int]: ...
    def decode(self, token_ids: list[int], /) -> str: ...


class Layout(NamedTuple):
    address: str
    mode: str
    requests: Endpoint
    results: Endpoint  # the engine's ROUTER, which per-worker mode doesn't have
    control: Endpoint | None

    def worker(self, pid: int) -> Endpoint:
        return parse_endpoint(f"ipc:///dev/shm/response_{self.address}_w{pid}.pull")


def layout_of(
    address: str | int, mode: str | None, result_port: int | None, control_port: int | None
) -> Layout:
    address = str(address)
    is_tcp = address.startswith("tcp://")
    if mode is None and (is_tcp or variable("FD_ENABLE_INTERNAL_ADAPTER")):
        mode = "per-step"
    mode = mode_named(
        mode or ("per-query" if variable("ZMQ_SEND_BATCH_DATA") == 0 else "per-worker")
    ).name
    if is_tcp != (mode == "per-step") or not (
        is_tcp or re.fullmatch(r"[\w.-]{1,64}", address, re.ASCII)
    ):
        raise ConfigError(
            f"bad address {address!r:.200} for {mode} mode: FastDeploy uses tcp://HOST:PORT for per-step "
            "(FD_ENABLE_INTERNAL_ADAPTER), and a bare name of its files in /dev/shm for the others"
        )
    if not is_tcp:
        files = (
            Endpoint(path=f"/dev/shm/{name}")
            for name in (f"{address}.socket", f"router_{address}.ipc")
        )
        return Layout(address, mode, next(files), next(files), None)
    default = None if re.search(r":[0-9*]+$", address) else _port("FD_ZMQ_RECV_REQUEST_SERVER_PORT")
    requests = parse_endpoint(address if default is None else f"{address}:{default}")
    ports = [
        requests.port,
        result_port or _port("FD_ZMQ_SEND_RESPONSE_SERVER_PORT") or requests.port + 1,
        control_port or _port("FD_ZMQ_CONTROL_CMD_SERVER_PORT") or requests.port + 2,
    ]
    if not all(is_integer(port, 1, 65535) for port in ports) or len(set(ports)) < 3:
        raise ConfigError(
            f"requests, results and control need three different ports from 1 to 65535, not {ports}"
        )
    return Layout(
        address, mode, requests, requests._replace(port=ports[1]), requests._replace(port=ports[2])
    )


def variable(name: str) -> int | None:
    """Of a list with a value for each data-parallel rank, the first."""
    text = os.environ.get(name, "").partition(",")[0].strip()
    if text and not re.fullmatch(r"[0-9]{1,9}", text):
        raise ConfigError(f"{name} must be a whole number, not {text!r:.40}")
    return int(text) if text else None


def _port(name: str) -> int | None:
    return variable(name) or variable(name + "S")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_exposure(endpoint: Endpoint, insecure: bool) -> None:
    if endpoint.host and not (insecure or is_loopback(endpoint.host)):
        raise ConfigError(
            f"refusing to bind {endpoint}, as FastDeploy's wire has no secret: pass --insecure"
        )


def check_shared(tokenizer: Any, abort_status: Any) -> None:
    """The settings that both ends take."""
    if tokenizer is not None and not all(
        callable(getattr(tokenizer, name, None)) for name in ("encode", "decode")
    ):
        raise ConfigError(
            f"a tokenizer needs encode and decode, which {type(tokenizer).__name__} lacks"
        )
    if abort_status is not None and not is_integer(abort_status, 0):
        raise ConfigError(f"abort_status must be a whole number or None, not {abort_status!r}")
