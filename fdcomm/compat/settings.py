"""From an address and FastDeploy's environment variables to a mode and its endpoints."""

from __future__ import annotations

import os
import re
import socket
from typing import Any, NamedTuple, Sequence

from ..errors import ConfigError
from ..messages import is_integer
from ..transport.addresses import Endpoint, is_loopback, parse_endpoint
from ..transport.modes import check_mode

ABORT_STATUS = 5  # RequestStatus.ABORT in FastDeploy's late revisions; earlier ones have 4


class Layout(NamedTuple):
    address: str
    mode: str
    requests: Endpoint
    results: Endpoint  # the engine's ROUTER, which per-worker mode doesn't have
    control: Endpoint | None = None  # only per-step mode has this

    def worker(self, pid: int) -> Endpoint:
        return parse_endpoint(f"ipc:///dev/shm/response_{self.address}_w{pid}.pull")


def layout_of(
    address: str | int, mode: str | None, result_port: int | None, control_port: int | None
) -> Layout:
    address = str(address)
    is_tcp = address.startswith("tcp://")
    is_name = re.fullmatch(r"[\w.-]{1,64}", address, re.ASCII)
    mode = check_mode(mode or _default_mode(is_tcp))
    if is_tcp and mode == "per-step":
        return Layout(address, mode, *_ports_of(address, result_port, control_port))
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


def _ports_of(address: str, result_port: int | None, control_port: int | None) -> list[Endpoint]:
    """The endpoints of requests, results and control."""
    if not re.search(r":[0-9*]+$", address):
        default = _port("FD_ZMQ_RECV_REQUEST_SERVER_PORT")
        if default is not None:
            address = f"{address}:{default}"
    requests = parse_endpoint(address)
    ports = [
        requests.port,
        result_port or _port("FD_ZMQ_SEND_RESPONSE_SERVER_PORT") or requests.port + 1,
        control_port or _port("FD_ZMQ_CONTROL_CMD_SERVER_PORT") or requests.port + 2,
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


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_no_secret() -> None:
    if os.environ.get("FDCOMM_SECRET"):
        raise ConfigError(
            "FDCOMM_SECRET is set, but FastDeploy's wire has no secret and would run in clear: "
            "unset it for this program, or use the native dialect"
        )


def check_exposure(endpoint: Endpoint, insecure: bool) -> None:
    if endpoint.host and not (insecure or is_loopback(endpoint.host)):
        raise ConfigError(
            f"refusing to bind {endpoint}, as FastDeploy's wire has no secret: pass --insecure"
        )


def check_unused(endpoint: Endpoint) -> None:
    """FastDeploy takes no lock on its files, so only connecting shows that one is alive."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if endpoint.path and probe.connect_ex(endpoint.path) == 0:
            raise ConfigError(f"can't bind {endpoint}: address already in use")


def check_shared(tokenizer: Any, abort_status: Any) -> None:
    """The settings that both ends take."""
    check_no_secret()
    methods = [getattr(tokenizer, name, None) for name in ("encode", "decode")]
    if tokenizer is not None and not all(map(callable, methods)):
        kind = type(tokenizer).__name__
        raise ConfigError(f"a tokenizer needs encode and decode, which {kind} lacks")
    if abort_status is not None and not is_integer(abort_status, 0):
        raise ConfigError(f"abort_status must be a whole number or None, not {abort_status!r}")
