"""From the text of `--engine` to an engine."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from ..engine.base import Engine
from ..engine.generator import as_engine
from ..errors import ConfigError


def load(reference: str) -> Any:
    """The object that `MODULE:NAME` or `FILE.py:NAME` names."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise ConfigError(f"can't load {reference!r}: write MODULE:NAME or FILE.py:NAME")
    try:
        sys.path.insert(
            0, os.path.dirname(os.path.abspath(source)) if source.endswith(".py") else os.getcwd()
        )
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
        return getattr(module, name)
    except Exception as error:
        raise ConfigError(f"can't load {reference}: {type(error).__name__}: {error}") from None


def _import_file(path: str) -> Any:
    name = Path(path).stem
    spec = importlib.util.spec_from_file_location(name + "_" if name in sys.modules else name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_engine(reference: str, arguments: dict[str, str], corpus: str | None = None) -> Engine:
    """NAME is a generator function, an Engine, or a class or function that makes one from `arguments`."""
    if corpus is not None and reference != "ngram":
        raise ConfigError("--corpus is for the ngram engine")
    arguments = arguments if corpus is None else {"corpus": _read_corpus(corpus)}
    found = load(
        f"{__package__.rpartition(chr(46))[0]}.engine.ngram:NgramEngine"
        if reference == "ngram"
        else reference
    )
    try:
        if inspect.isclass(found) or (
            inspect.isfunction(found) and (arguments or not _needs_argument(found))
        ):
            found = found(**arguments)
        return as_engine(found)
    except ConfigError as error:
        raise ConfigError(f"can't load {reference}: {error}") from None
    except Exception as error:
        raise ConfigError(f"can't load {reference}: {type(error).__name__}: {error}") from None


def _read_corpus(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
        if "\0" not in text:  # UTF-16 without its mark decodes too
            return text
    except OSError as error:
        raise ConfigError(f"can't read the corpus {path}: {error.strerror}") from None
    except UnicodeError:
        pass
    raise ConfigError(f"can't read the corpus {path}: save it as UTF-8 text")


def _needs_argument(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return inspect.isgeneratorfunction(function) or any(
        each.default is each.empty for each in parameters
    )
