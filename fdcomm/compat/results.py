"""An `Output` as FastDeploy's result dict, and back. Rules only."""

from __future__ import annotations

import math
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from .. import errors
from ..errors import Aborted, EngineError, Error, InvalidRequest, Unavailable, bad_output
from ..messages import Logprob, Output, Request, short_id
from ..rows import PARTS, count_tokens, row_of
from ..transport.wire import LEAST_LOGPROB, Fields
from .arrays import Array
from .frames import OURS
from .requests import RequestWriter
from .tokens import LONGEST_CHARACTER, Detokenizer, encode

# An error is sent with the first code that fits it, or else with 500.
_ERRORS: dict[int, type[Error]] = {
    400: InvalidRequest,
    410: errors.Expired,
    404: errors.UnknownRequest,
    429: errors.Overloaded,
    499: Aborted,
    503: Unavailable,
    502: errors.Overloaded,  # a decode node is out of blocks
}
# The parts of an output that FastDeploy has no key for, or none that loses nothing.
_OUR_PARTS = PARTS.keys() - {"reasoning", "embedding", "error"}


def error_in(result: Fields) -> Error | None:
    if OURS in result:
        return errors.as_error(errors.from_dict(result[OURS]))
    code = _unwrapped(result.get("error_code")) or 200
    text = _unwrapped(result.get("error_msg") or result.get("error_message"))
    if text == "Aborted":
        return Aborted("the request was aborted")
    if code == 200 and "incomplete" not in str(text):  # FastDeploy cuts replies short under 200
        return None
    kind = _ERRORS.get(code, EngineError)
    return kind(str(text or f"the engine gave error {code}")[: errors.LONGEST_TEXT])


def _unwrapped(value: Any) -> Any:
    """In a pooling result these values come in tuples of one."""
    return value[0] if isinstance(value, (list, tuple)) else value


# The engine's end


@dataclass
class ResultWriter:
    """Writes one request's results. FastDeploy refuses a top-level key that it doesn't know."""

    id: str
    tokenizer: Any = None
    for_fdcomm: bool = False  # the request came from fdcomm's client
    prompt: str = ""
    prompt_ids: array[int] = field(default_factory=lambda: array("q"))  # a list is 5 times this
    began: float = field(default_factory=time.time)
    written_tokens: int = 0
    written: int = 0  # outputs
    has_begun: bool = False  # a result has left

    def write(self, output: Output) -> Fields:
        head = {"request_id": self.id, **self._status(output.error, "error_msg")}
        if output.error is not None:
            return {**head, "finished": True, "outputs": None, "metrics": None}

        is_pooled = output.embedding is not None
        outputs: Fields = {"data": output.embedding} if is_pooled else self._generated(output)
        _, _, parts = row_of(output)
        outputs[OURS] = {name: parts[name] for name in parts if name in _OUR_PARTS}
        now = time.time()
        is_first = output.seq == 0
        finished = output.finish_reason is not None
        metrics = {
            "arrival_time": now,
            "inference_start_time": self.began,
            "first_token_time": now - self.began if is_first else None,
            "engine_recv_latest_token_time": now,
        }
        if finished:
            metrics["request_start_time"] = self.began
        return {
            **head,
            "finished": finished,
            "outputs": outputs,
            "metrics": metrics,
            "prompt": self.prompt if is_first or finished else None,
            "prompt_token_ids": self.prompt_ids.tolist() if is_first or finished else [],
            "num_cached_tokens": 0,
        }

    def _status(self, error: Error | None, text_key: str) -> Fields:
        """FastDeploy shows the text to its HTTP caller, and an exception's may hold anything."""
        if error is None:
            return {"error_code": 200, text_key: None}
        code = next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), 500)
        text = str(error)
        if code == 500 and error.code != errors.BAD_OUTPUT:
            kind = error.code or type(error).__name__
            text = f"the engine raised {kind} on {short_id(self.id)}: its log has the message"
        details = {OURS: errors.to_dict(error)} if self.for_fdcomm else {}
        return {"error_code": code, text_key: text, **details}

    def _generated(self, output: Output) -> Fields:
        ids = output.token_ids or self._ids_of(output.text)
        sent_before = self.written_tokens
        self.written_tokens += len(ids)
        return {
            "index": 0,
            "send_idx": sent_before,
            "token_ids": ids,
            "text": output.text,
            "reasoning_content": output.reasoning,
            "top_logprobs": self._triple(ids, output.logprobs) if output.logprobs else None,
            "draft_top_logprobs": None,
        }

    def _ids_of(self, text: str) -> list[int]:
        """fdcomm's client needs none, and would count them as the engine's own tokens."""
        if self.tokenizer is None or self.for_fdcomm or not text:
            return []
        return encode(self.tokenizer, text, bare=True)

    def _triple(self, ids: list[int], entries: list[Logprob]) -> list[Any]:
        """Rows of ids, rows of logprobs, and ranks. The alternatives' ids take a tokenizer."""
        id_rows = []
        logprob_rows = []
        ranks = []
        for token, entry in zip(ids, entries):
            chosen = entry["logprob"]
            id_rows.append([token])
            logprob_rows.append([chosen])
            for text, logprob in entry["top"]:
                found = self._ids_of(text)
                if found:
                    id_rows[-1].append(found[-1])
                    logprob_rows[-1].append(logprob)
            ranks.append(1 + sum(logprob > chosen for _, logprob in entry["top"]))
        return [id_rows, logprob_rows, ranks]


@dataclass
class ReplyWriter(ResultWriter):
    """Writes the one result of a command."""

    key: str = "request_id"  # or `task_id`, as the command had it

    def write(self, output: Output) -> Fields:
        status = self._status(output.error, "error_message")
        return {self.key: self.id, "finished": True, "result": output.extra, **status}


# The caller's end


class ResultReader:
    """Reads one request's results. FastDeploy's have neither text nor a finish reason.

    The Server that an output goes to checks the types of its parts.
    """

    def __init__(self, request: Request, max_tokens: int | None, writer: RequestWriter) -> None:
        self.request_id = request.id
        self._max_tokens = max_tokens or math.inf
        self._refusal = writer.refusal_of(request)
        self._most_logprobs = request.logprobs
        self._tokenizer = writer.settings.tokenizer
        self._detokenizer = Detokenizer(self._tokenizer)
        self._end_ids = writer.settings.eos_token_ids or ()
        self._stop_ids = set(request.options.get("stop_token_ids") or ())
        self._min_tokens = request.options.get("min_tokens") or 0
        needs_text = bool(request.stop) or not request.options.get("return_token_ids")
        self._lacks_text = needs_text and self._tokenizer is None
        self._tokens_read = 0

    def read(self, result: Fields) -> Output | None:
        """Raises an `Error`, or whatever a wrong type or the tokenizer causes."""
        error = error_in(result)
        if error is not None:
            raise error
        parts = result["outputs"] or {}
        finished = bool(result["finished"])
        output = Output(self.request_id, parts.get("text") or "", _listed(parts.get("token_ids")))
        output.reasoning = parts.get("reasoning_content") or None
        if "data" in parts:
            output.embedding = [float(value) for value in _listed(parts["data"])]
        if (parts.get("send_idx") or 0) > self._tokens_read:
            lost = f"the engine's outputs from token {self._tokens_read} on were lost on the way"
            raise Unavailable(lost)
        count = count_tokens(row_of(output))
        self._tokens_read += count

        if OURS in parts:
            for name in parts[OURS].keys() & _OUR_PARTS:
                setattr(output, name, parts[OURS][name])
            output.finish_reason = (output.finish_reason or "stop") if finished else None
            return output

        if self._refusal is not None:  # only now is it known that the engine is FastDeploy's
            raise self._refusal
        if parts.get("tool_calls"):
            raise bad_output("the engine sent tool calls, which FastDeploy's wire has no form for")
        if not (count or finished):
            return None  # the runner would count it as a token
        self._complete(output, parts, finished)
        self._check_text(output, parts)
        return output

    def _complete(self, output: Output, parts: Fields, finished: bool) -> None:
        ids = output.token_ids
        stop_at = self._first_stop(ids)
        if stop_at is None and self._tokens_read >= self._max_tokens:
            output.finish_reason = "length"
        elif stop_at is not None or finished:
            output.finish_reason = "stop"
        is_last = output.finish_reason is not None
        if self._tokenizer is not None and (ids or self._detokenizer.undecoded):
            output.text = self._detokenizer.feed(ids[:stop_at], is_last)

        if self._most_logprobs is not None and ids:
            triple = parts.get("top_logprobs")
            may_be_end_token = finished and len(ids) == 1 and self._tokens_read > 1
            if triple:
                output.logprobs = self._logprobs(triple) or None
            elif not (stop_at == 0 or may_be_end_token):  # an end token may have none
                cause = "this engine gives no logprobs: FastDeploy needs --enable-logprob"
                raise InvalidRequest(cause, "logprobs")

    def _first_stop(self, ids: list[int]) -> int | None:
        """Where in the latest result's ids the reply ends, if it does."""
        earlier = self._tokens_read - len(ids)
        for at, token in enumerate(ids):
            may_stop = earlier + at + 1 >= self._min_tokens
            if token in self._end_ids or (may_stop and token in self._stop_ids):
                return at
        return None

    def _check_text(self, output: Output, parts: Fields) -> None:
        """Ids alone must not pass for an empty answer."""
        if output.text or output.reasoning:
            self._lacks_text = False
        most_without_text = 1 if output.finish_reason else LONGEST_CHARACTER
        is_overdue = parts.get("text") is None or self._tokens_read > most_without_text
        if self._lacks_text and self._tokens_read and is_overdue:
            raise bad_output(
                "the engine's results carry token ids but no text: give a tokenizer "
                "(--tokenizer), set FD_ENABLE_RETURN_TEXT=1 on the engine, or ask for "
                "return_token_ids"
            )

    def _logprobs(self, triple: Any) -> list[Logprob]:
        entries: list[Logprob] = []
        for id_row, logprob_row in zip(_listed(triple[0]), _listed(triple[1])):
            names = map(self._name_of, _listed(id_row))
            values = [max(LEAST_LOGPROB, value) for value in _listed(logprob_row)]
            (token, logprob), *others = zip(names, values)
            top = others[: self._most_logprobs]
            entries.append({"token": token, "logprob": logprob, "top": top})
        return entries

    def _name_of(self, token: int) -> str:
        return f"token_id:{token}" if self._tokenizer is None else self._tokenizer.decode([token])


def _listed(value: Any) -> list[Any]:
    return list(value.tolist() if isinstance(value, Array) else value or ())
