"""An `Output` as FastDeploy's result dict, and back. Rules only."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from ..engine.generator import blame_engine
from ..engine.text import TextFilter
from ..errors import (
    Aborted,
    EngineError,
    Error,
    Expired,
    InvalidRequest,
    Overloaded,
    Unavailable,
    UnknownRequest,
)
from ..messages import Logprob, Output, Request
from ..transport.wire import Message
from .arrays import Array
from .requests import OURS, eos_ids, refuse_ignored, token_ids
from .settings import Tokenizer

_ERRORS: dict[int, type[Error]] = {
    400: InvalidRequest, 410: Expired, 404: UnknownRequest, 429: Overloaded, 499: Aborted, 503: Unavailable,
    502: Overloaded,
}  # fmt: skip
_OUR_PARTS = {
    "finish_reason": str,
    "usage": dict,
    "logprobs": list,
    "prompt": dict,
    "extra": object,
}
LONGEST_CHARACTER = (
    16  # tokens that may pass without text before it counts as missing, or as broken
)


def code_of(error: Error | None) -> int:
    return (
        200
        if error is None
        else next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), 500)
    )


def error_in(result: Message) -> Error | None:
    parts = (result.get("error_code"), result.get("error_msg") or result.get("error_message"))
    code, text = (
        part[0] if isinstance(part, (list, tuple)) else part for part in parts
    )  # as pooling results have
    if text == "Aborted":
        return Aborted("the request was aborted")
    if code in (200, None) and "incomplete" not in str(
        text
    ):  # FastDeploy cuts a reply short under code 200 too
        return None
    return _ERRORS.get(code or 200, EngineError)(
        str(text or f"the engine gave error {code}")[:2000]
    )


@dataclass
class ResultWriter:
    """Writes one request's results. It adds no key at the top level, where FastDeploy refuses unknown ones."""

    id: str
    prompt: str = ""
    prompt_ids: list[int] = field(default_factory=list)
    tokenizer: Tokenizer | None = None
    began: float = field(default_factory=time.time)
    tokens: int = 0  # written so far
    reply_key: str | None = None  # for a command: `request_id` or `task_id`, as it came

    def write(self, output: Output) -> Message:
        if self.reply_key is not None:
            failure = {
                "error_code": code_of(output.error),
                "error_message": output.error and str(output.error),
            }
            return {self.reply_key: self.id, "finished": True, "result": output.extra, **failure}
        now, first, finished = time.time(), output.seq == 0, output.finish_reason is not None
        if output.error is not None:
            failure = {"error_code": code_of(output.error), "error_msg": str(output.error)}
            return {
                "request_id": self.id,
                "finished": True,
                "outputs": None,
                "metrics": None,
                **failure,
            }
        outputs: Message = (
            {"data": output.embedding} if output.embedding is not None else self._generated(output)
        )
        outputs[OURS] = {
            name: getattr(output, name) for name in _OUR_PARTS if getattr(output, name) is not None
        }
        metrics = {
            "arrival_time": now,
            "inference_start_time": self.began,
            "engine_recv_latest_token_time": now,
        }
        return {
            "request_id": self.id,
            "finished": finished,
            "outputs": outputs,
            "metrics": {**metrics, "first_token_time": now - self.began if first else None},
            "prompt": self.prompt if first or finished else None,
            "prompt_token_ids": self.prompt_ids if first or finished else [],
            "num_cached_tokens": 0,
            "error_code": 200,
            "error_msg": None,
        }

    def _generated(self, output: Output) -> Message:
        ids = output.token_ids or self._ids(output.text)
        before, self.tokens = self.tokens, self.tokens + len(ids)
        return {
            "index": 0,
            "send_idx": before,
            "token_ids": ids,
            "text": output.text,
            "reasoning_content": output.reasoning,
            "top_logprobs": self._triple(ids, output.logprobs) if output.logprobs else None,
            "draft_top_logprobs": None,
        }

    def _ids(self, text: str) -> list[int]:
        try:
            return token_ids(self.tokenizer, text, bare=True) if self.tokenizer and text else []
        except Exception as error:  # the text goes out all the same
            blame_engine(error)
            return []

    def _triple(self, ids: list[int], entries: list[Logprob]) -> list[Any]:
        """Rows of ids, rows of logprobs, and ranks. The alternatives' ids take a tokenizer."""
        id_rows, logprob_rows, ranks = [], [], []
        for token, entry in zip(ids, entries):
            others = [
                (found[-1], logprob) for text, logprob in entry["top"] if (found := self._ids(text))
            ]
            id_rows.append([token, *(other for other, _ in others)])
            logprob_rows.append([entry["logprob"], *(logprob for _, logprob in others)])
            ranks.append(1 + sum(logprob > entry["logprob"] for _, logprob in entry["top"]))
        return [id_rows, logprob_rows, ranks]


class ResultReader:
    """Reads one request's results. Against FastDeploy that takes text, stops, the finish reason and usage too."""

    def __init__(
        self, request: Request, prompt_ids: list[int], tokenizer: Tokenizer | None, needs_text: bool
    ) -> None:
        self._request = request
        self._prompt_ids = prompt_ids
        self._tokenizer = tokenizer
        self._lacks_text = needs_text and tokenizer is None
        self._held: list[Output] = []  # until some text shows that there will be any
        self._filter = TextFilter(request.stop)
        self._stop_ids = {*eos_ids(tokenizer), *(request.options.get("stop_token_ids") or ())}
        self._owes_prompt = bool(request.echo or request.options.get("return_token_ids"))
        self._tokens = self._outputs = 0
        self._context: list[
            int
        ] = []  # the tokens of the latest text, since a token's text depends on them
        self._undecoded: list[int] = []
        self._is_first = True
        self.from_fdcomm = False

    def read(self, result: Message) -> list[Output]:
        """Raises an `Error`, or whatever a wrong type or the tokenizer causes."""
        parts, finished = result["outputs"] or {}, bool(result["finished"])
        ids = [_expect(token, int) for token in _listed(parts.get("token_ids"))]
        output = Output(self._request.id, _expect(parts.get("text") or "", str), ids)
        output.reasoning = _expect(parts.get("reasoning_content") or "", str) or None
        output.embedding = (
            [float(value) for value in _listed(parts["data"])] if "data" in parts else None
        )
        if (parts.get("send_idx") or 0) > max(self._tokens, self._outputs):
            raise Unavailable(
                f"the engine's outputs from token {self._tokens} on were lost on the way"
            )
        self._tokens += len(output.token_ids)
        self._outputs += bool(output.text or output.token_ids)
        self._prompt_ids = self._prompt_ids or _listed(result.get("prompt_token_ids"))
        self.from_fdcomm = OURS in parts
        if self.from_fdcomm:  # its runner has done the rest
            for name in parts[OURS].keys() & _OUR_PARTS.keys():
                setattr(output, name, _expect(parts[OURS][name], _OUR_PARTS[name]))
            output.finish_reason = (output.finish_reason or "stop") if finished else None
            return [output]
        if self._is_first:  # no sooner can we tell that the engine is not fdcomm's
            self._is_first = False
            refuse_ignored(self._request, self._tokenizer)
        self._lacks_text = self._lacks_text and not (output.text or output.reasoning)
        self._held.append(self._complete(output, parts, finished))
        if self._lacks_text and self._tokens:  # ids alone must not pass for an empty answer
            if parts.get("text") is None or self._tokens > (1 if finished else LONGEST_CHARACTER):
                raise EngineError(
                    "the engine's results carry token ids but no text: give a tokenizer (--tokenizer), "
                    "set FD_ENABLE_RETURN_TEXT=1 on the engine, or ask for return_token_ids"
                )
            if output.finish_reason is None:
                return []
        released, self._held = self._held, []
        return released

    def _complete(self, output: Output, parts: Message, finished: bool) -> Output:
        request, ids = self._request, output.token_ids
        stop_at = next((at for at, token in enumerate(ids) if token in self._stop_ids), None)
        finished = finished or stop_at is not None
        if self._tokenizer is not None and (ids or self._undecoded):
            output.text = self._decode(self._tokenizer, ids[:stop_at], finished)
        output.text = self._filter.feed(output.text, finished)
        if request.logprobs is not None and ids:
            only_ends = stop_at == 0 or (
                finished and len(ids) == 1 and self._tokens > 1
            )  # an end token may have none
            if not (parts.get("top_logprobs") or only_ends):
                raise InvalidRequest(
                    "this engine gives no logprobs: FastDeploy needs --enable-logprob", "logprobs"
                )
            output.logprobs = self._logprobs(parts.get("top_logprobs"))
        if self._owes_prompt:
            self._owes_prompt = False
            text = request.prompt or (
                self._tokenizer.decode(self._prompt_ids) if self._tokenizer else ""
            )
            output.prompt = {"text": text, "token_ids": self._prompt_ids}
        if finished or self._filter.stopped:
            count = self._tokens or self._outputs
            ran_out = (
                count >= (request.max_tokens or count + 1)
                and stop_at is None
                and not self._filter.stopped
            )
            output.finish_reason = "length" if ran_out else "stop"
            prompt_tokens = len(self._prompt_ids) or request.count_prompt()
            output.usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        return output

    def _decode(self, tokenizer: Tokenizer, ids: list[int], last: bool) -> str:
        self._undecoded += ids
        known = tokenizer.decode(self._context) if self._context else ""
        text = tokenizer.decode(self._context + self._undecoded)[len(known) :]
        if (
            (not text or text.endswith("\ufffd"))
            and not last
            and len(self._undecoded) < LONGEST_CHARACTER
        ):
            return ""
        self._context, self._undecoded = self._undecoded, []
        return text

    def _logprobs(self, triple: Any) -> list[Logprob] | None:
        entries: list[Logprob] = []
        for ids, logprobs in zip(*map(_listed, triple[:2])) if triple else ():
            names = [
                self._tokenizer.decode([each]) if self._tokenizer else f"token_id:{each}"
                for each in _listed(ids)
            ]
            pairs: list[Any] = [
                [name, max(-9999.0, value)] for name, value in zip(names, _listed(logprobs))
            ]
            entries.append(
                {
                    "token": pairs[0][0],
                    "logprob": pairs[0][1],
                    "top": pairs[1:][: self._request.logprobs],
                }
            )
        return entries or None


def _listed(value: Any) -> list[Any]:
    return list(value.tolist() if isinstance(value, Array) else value or ())


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} stands in place of {kind.__name__}")
    return value
