"""Who may call: the API key, and the origins whose pages a browser lets read our replies."""

from __future__ import annotations

import hmac
import logging
import os
import re
from typing import Iterable, List, Mapping, Tuple

from ..errors import ConfigError
from .errors import Refused

logger = logging.getLogger(__name__)

Headers = List[Tuple[str, str]]

PREFLIGHT_HEADERS = [
    ("Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE"),
    ("Access-Control-Allow-Headers", "Authorization, *"),  # the star covers all but that one
    ("Access-Control-Max-Age", "600"),
]
_EXPOSED = ("Access-Control-Expose-Headers", "X-Request-Id, Retry-After")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


def read_api_key(given: str | None) -> bytes:
    """The key without the newline or BOM of the file that it came from. Empty if there is none."""
    # An empty argument is usually an unset variable, so it must not turn the check off.
    typed = given or os.environ.get("FDCOMM_API_KEY", "")
    key = os.fsdecode(typed).lstrip("\ufeff").strip()
    source = "the API key" if given else "FDCOMM_API_KEY"
    if typed and not key:
        raise ConfigError(f"{source} is only white space")
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", key):
        raise ConfigError(f"{source} holds a line break or a control character: no header can")
    if given is not None and not key:
        logger.warning("the API key is empty, so every caller is let in")
    return os.fsencode(key)


def check_key(key: bytes, authorization: str) -> None:
    if not key:
        return
    scheme, _, offered = authorization.partition(" ")
    matches = hmac.compare_digest(offered.strip(" ").encode("latin-1"), key)
    if not matches or scheme.lower() != "bearer":
        raise Refused(401, "the API key is missing or wrong", "invalid_api_key")


class Origins:
    """CORS: a page may read our replies only if they name its origin."""

    def __init__(self, allowed: str | Iterable[str]) -> None:
        typed = [allowed] if isinstance(allowed, str) else allowed
        self._allowed = {_as_a_browser_sends(origin) for origin in typed}

    def is_preflight(self, method: str, headers: Mapping[str, str]) -> bool:
        """Whether a browser asks what an allowed page may send. It never brings the key."""
        if method != "OPTIONS" or "access-control-request-method" not in headers:
            return False
        return "*" in self._allowed or headers.get("origin") in self._allowed

    def headers_for(self, origin: str | None) -> Headers:
        if not self._allowed:
            return []
        if "*" in self._allowed:
            return [("Access-Control-Allow-Origin", "*"), _EXPOSED]
        vary = ("Vary", "Origin")  # or a cache would give one origin's reply to another
        if origin in self._allowed:
            return [("Access-Control-Allow-Origin", origin), _EXPOSED, vary]
        return [vary]


def _as_a_browser_sends(typed: str) -> str:
    origin = typed.strip().lower().rstrip("/")
    if origin in ("*", "null"):  # a page opened from a file has the origin "null"
        return origin
    if not _ORIGIN.fullmatch(origin):
        raise ConfigError(
            f"allow_origin must be * or one origin, such as https://example.com or "
            f"http://localhost:3000, with no path, not {typed!r}"
        )
    default_port = _DEFAULT_PORT.fullmatch(origin)
    if default_port:
        return default_port[1] or default_port[2]
    return origin
