"""Which node of a deployment takes the calls: the first of `ips`, as in FastDeploy."""

from __future__ import annotations

import re
import socket
from typing import Sequence
from urllib.parse import urlsplit

from ..errors import ConfigError


def other_master(ips: str | Sequence[str]) -> str | None:
    """The master as it was written, unless it is this host or there is none."""
    listed = ips if isinstance(ips, str) else ",".join(ips)
    nodes = listed.replace(",", " ").split()
    if not nodes or _is_this_host(_host_of(nodes[0])):
        return None
    return nodes[0]


def _host_of(node: str) -> str:
    """People write a node alone, with a port, or as a URL."""
    is_bare_ipv6 = node.count(":") > 1 and "[" not in node and "//" not in node
    if is_bare_ipv6:
        return node
    try:
        host = urlsplit(node if "//" in node else f"//{node}").hostname
    except ValueError:
        host = None
    if not host or not re.fullmatch(r"[\w.:%-]+", host):
        raise ConfigError(f"ips must list hosts, such as 10.0.0.1,10.0.0.2, and not {node!r}")
    return host


def _is_this_host(host: str) -> bool:
    """Only an address of this machine can be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError):
        return False
    return True
