"""This layer's part in the commands: its flags, and the two ends of `--dialect fastdeploy`."""

from __future__ import annotations

import inspect
from argparse import Namespace
from typing import Any

from .. import compat  # which loads its classes only when they are used
from ..commands.checks import check_workers
from ..commands.flags import Flag, flag_of, given
from ..errors import ConfigError
from .settings import CHOICES, Settings

_NATIVE_FLAGS = "role split prefill replicas reply_bind reply_address retries store"


def status(text: str) -> int | None:
    return None if text == "none" else int(text)


def token_ids(text: str) -> list[int]:
    """Also as people paste them from generation_config.json: [1, 2]."""
    return [int(word) for word in text.strip("[] ").replace(",", " ").split()]


_HEADING = "with --dialect fastdeploy"
FLAGS = {
    (_HEADING, "serve engine http complete batch"): [
        Flag("--codec NAME", list(CHOICES["codec"]), "of per-query results", Settings.codec),
        Flag("--tokenizer MODULE:NAME", str, "an object with encode and decode; or none"),
        Flag("--abort-status N", status, "5, 4, or none", Settings.abort_status),
        Flag("--result-port PORT", int, "in per-step mode; by default the address's port plus 1"),
        Flag("--control-port PORT", int, "in per-step mode; by default the address's port plus 2"),
    ],
    (_HEADING, "serve http complete batch"): [
        Flag("--max-model-len N", int, "tokens in prompt and reply; by default the tokenizer's"),
        Flag("--eos-token-ids A,B", token_ids, "every end token; by default the tokenizer's"),
        Flag("--guided-decoding", bool, "the engine has a --guided-decoding-backend"),
        Flag("--request-codec NAME", list(CHOICES["request_codec"]), "as the engine reads", "json"),
        Flag("--envelope", bool, "wrap each request in __meta and data"),
        Flag("--id-separator TEXT", str, "between a call's id and a choice's number", "_"),
    ],
}


def check_flags(args: Namespace) -> None:
    for flag in _NATIVE_FLAGS.split():
        if getattr(args, flag):
            raise ConfigError(f"{flag_of(flag)} can't be used with --dialect fastdeploy")
    if len(args.connect) > 1:
        raise ConfigError("--dialect fastdeploy has one engine: give no second --connect")


def make_server(args: Namespace, **link: Any) -> compat.Server:
    server = compat.Server(args.bind, args.mode, **_settings_in(args), **link)
    args.mode = server.mode  # the environment may have chosen it
    return server


def make_client(address: str, args: Namespace, **link: Any) -> compat.Client:
    client = compat.Client(address, args.mode, **_settings_in(args), **link)
    client.shares_port = args.workers > 1
    args.mode = client.mode  # the environment may have chosen it
    check_workers(args)
    engine_is_fdcomm = args.command == "serve" or args.tokenizer == "none"
    if not engine_is_fdcomm and not (client.max_model_len and client.eos_token_ids):
        raise ConfigError(
            "a FastDeploy engine fails on a request that lacks a length or end tokens: give "
            "--max-model-len and --eos-token-ids, or a --tokenizer that knows them. "
            "For an engine of fdcomm's, give --tokenizer none"
        )
    return client


def _settings_in(args: Namespace) -> dict[str, Any]:
    ours = {flag.usage.split()[0] for flags in FLAGS.values() for flag in flags}
    settings = {name: value for name, value in vars(args).items() if flag_of(name) in ours}
    settings["tokenizer"] = _load_tokenizer(args.tokenizer)
    settings["aggregate"] = args.aggregate or None  # then the environment decides
    return {**settings, **given(args, "connections")}


def _load_tokenizer(reference: str | None) -> Any:
    """NAME is the tokenizer, or a class or function that makes it."""
    from ..commands.loading import explaining_failure, load  # here, as it imports the engine

    if not reference or reference == "none":
        return None
    found = load(reference)
    with explaining_failure(reference):
        return found() if inspect.isclass(found) or inspect.isfunction(found) else found
