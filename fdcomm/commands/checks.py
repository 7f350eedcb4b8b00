"""What the grammar can't tell: values out of range, and flags that don't go together.

All of it is checked before a model loads, which may take minutes.
"""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace

from ..errors import ConfigError
from ..limits import LONGEST_TIME, Limits
from .ends import addresses_in, layer, present_layers
from .flags import flag_of, limits_in
from .values import chat_template

# The least and the most of each flag that no class checks.
RANGES = {
    "workers": (1, 256),
    "replicas": (1, 256),
    "restart_unhealthy": (0, LONGEST_TIME),
    "concurrency": (1, 1024),
}


def check_flags(args: Namespace) -> None:
    Limits.of(limits_in(args))
    for name, (least, most) in RANGES.items():
        value = getattr(args, name)
        if value is not None and not least <= value <= most:
            raise ConfigError(f"{flag_of(name)} must be from {least} to {most:.0f}, not {value}")
    for name in ("engine", "corpus", "store", "host", "chat_template"):
        if getattr(args, name) == "":  # most likely a variable that is not set
            raise ConfigError(f"{flag_of(name)} is empty: give it a value, or leave it out")
    check_workers(args)
    if args.command == "http":
        has_engines = args.connect and not args.prefill and not args.decode
        has_pairs = args.prefill and args.decode and not args.connect
        if not (has_engines or has_pairs):
            raise ConfigError("give either --connect, or both --prefill and --decode")
    if args.connect and args.engine != "ngram":
        raise ConfigError("give either --connect or --engine")
    is_stream = args.corpus and os.path.exists(args.corpus) and not os.path.isfile(args.corpus)
    if args.command == "serve" and is_stream:
        raise ConfigError(f"the corpus {args.corpus} must be a file: each restart reads it again")
    has_own_engine = args.command in ("serve", "batch") and not args.connect
    if has_own_engine or args.workers > 1 or (args.dialect != "native" and args.connect):
        try:
            tempfile.gettempdir()
        except OSError:
            raise ConfigError("no temporary folder is writable: set TMPDIR to one") from None
    if args.replicas and args.split:
        raise ConfigError("--replicas can't be used with --split")
    if args.dialect == "fastdeploy":
        layer("compat").check_flags(args)
    if args.replicas or "failover" in present_layers():
        layer("failover").settle_flags(args, addresses_in(args))
    if args.chat_template is not None:  # read once, as it may come from a pipe
        args.chat_template = chat_template(args.chat_template)


def check_workers(args: Namespace) -> None:
    if args.workers > 1 and args.mode == "per-step":
        raise ConfigError(
            "--workers can't be used in per-step mode, where the engine serves one client at a time"
        )
    has_several_engines = len(addresses_in(args)) > 1 and args.command != "status"
    for name in ("reply_address", "reply_bind"):
        address = getattr(args, name)
        if (args.workers > 1 or has_several_engines) and address and not address.endswith("*"):
            remedy = "use tcp://HOST:* to give each a port"
            raise ConfigError(f"--workers or engines can't share one {flag_of(name)}: {remedy}")
