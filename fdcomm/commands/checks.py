"""What the grammar can't tell: values out of range, and flags that don't go together.

All of it is checked before a model loads, which may take minutes.
"""

from __future__ import annotations

import logging
import os
from argparse import ArgumentParser, Namespace

from ..errors import ConfigError
from ..limits import LONGEST_TIME, Limits
from . import layers
from .flags import limits_in

logger = logging.getLogger(__name__)

MOST_PROCESSES = 256  # workers, and replicas


def check_flags(args: Namespace) -> None:
    Limits.of(limits_in(args))
    check_workers(args)
    if args.command == "http":
        _check_addresses(args)
    if args.command == "serve":
        _check_serve(args)
    if args.command in ("serve", "engine"):
        _check_engine(args)
    if args.command in ("serve", "http"):
        _check_endpoint(args)
    if args.retries or args.store is not None:
        layers.require("failover").check_combination(args)
    if args.dialect != "fastdeploy":
        _warn_of_unused_flags(args, "compat", "--dialect fastdeploy")
    if not (args.split or args.role):
        _warn_of_unused_flags(args, "splitwise", "--split or --role")


def check_workers(args: Namespace) -> None:
    _check_range(args, "workers", 1, MOST_PROCESSES)
    if args.workers == 1:
        return
    if args.mode == "per-step":
        raise ConfigError(
            "--workers can't be used in per-step mode, where the engine serves one client at a time"
        )
    replies = {"--reply-address": args.reply_address, "--reply-bind": args.reply_bind}
    for flag, address in replies.items():
        if address and not address.endswith("*"):
            raise ConfigError(
                f"--workers can't share one {flag}: use tcp://HOST:* to give each a port"
            )


def _check_addresses(args: Namespace) -> None:
    has_engines = args.connect and not args.prefill and not args.decode
    has_pairs = args.prefill and args.decode and not args.connect
    if not (has_engines or has_pairs):
        raise ConfigError("give either --connect, or both --prefill and --decode")


def _check_serve(args: Namespace) -> None:
    _check_range(args, "restart_unhealthy", 0.1, LONGEST_TIME)
    _check_range(args, "replicas", 1, MOST_PROCESSES)
    if args.replicas:
        layers.require("failover")
        if args.split or args.dialect != "native":
            raise ConfigError("--replicas can't be used with --split or --dialect fastdeploy")
    if args.corpus and os.path.exists(args.corpus) and not os.path.isfile(args.corpus):
        raise ConfigError(
            f"the corpus {args.corpus} must be a file: serve reads it again at each restart"
        )


def _check_engine(args: Namespace) -> None:
    for name in ("engine", "corpus", "store"):
        if getattr(args, name) == "":  # as a path, it would mean the working directory
            raise ConfigError(f"{_flag(name)} is empty")
    hour = 3_600_000
    _check_range(args, "max_batch", 1, 2**63)
    _check_range(args, "threads", 1, 2**63)
    _check_range(args, "step_ms", 0, hour)
    _check_range(args, "batch_wait_ms", 0, hour)


def _check_range(args: Namespace, name: str, least: float, most: float) -> None:
    value = getattr(args, name)
    if value is not None and not least <= value <= most:
        allowed = f"{least} or more" if most == 2**63 else f"from {least} to {most:.0f}"
        raise ConfigError(f"{_flag(name)} must be {allowed}, not {value}")


def _check_endpoint(args: Namespace) -> None:
    from ..web.access import Origins, read_api_key  # an engine doesn't load the web layer
    from ..web.app import check_keepalive

    read_api_key(args.api_key)
    args.api_key = args.api_key or None  # or each worker would warn of an empty one again
    Origins(args.allow_origin)
    check_keepalive(args.keepalive)
    if args.host == "":  # most likely a variable that is not set
        logger.warning("--host is empty, so the endpoint listens on every interface")


def _warn_of_unused_flags(args: Namespace, layer_name: str, switch: str) -> None:
    layer = layers.find(layer_name)
    if layer is None:
        return
    its_flags = ArgumentParser()
    layer.add_flags(its_flags, args.command)
    for name, default in vars(its_flags.parse_args([])).items():
        if getattr(args, name, default) != default:
            logger.warning("%s does nothing without %s", _flag(name), switch)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
