"""A chat as the text of a prompt."""

from __future__ import annotations

import json
from typing import Any, Mapping, Sequence

from ..messages import require

INDENT = "  "


def chat_ending(options: Mapping[str, Any]) -> dict[str, bool]:
    """How a chat's prompt ends, as the two arguments that chat templates take for it."""
    continues = options.get("continue_final_message")
    opens_turn = options.get("add_generation_prompt")
    require(continues in (None, True, False), "continue_final_message", "true or false")
    require(opens_turn in (None, True, False), "add_generation_prompt", "true or false")
    require(not (continues and opens_turn), "add_generation_prompt", "false to continue a message")
    if opens_turn is None:
        opens_turn = not continues
    return {"continue_final_message": bool(continues), "add_generation_prompt": bool(opens_turn)}


def plain_chat(messages: Sequence[dict[str, Any]], options: Mapping[str, Any] | None = None) -> str:
    """The template for engines that have none: a turn is `role: content`."""
    ending = chat_ending(options or {})
    text = "\n".join(_plain_turn(message) for message in messages)
    if ending["continue_final_message"]:
        return text
    if ending["add_generation_prompt"]:
        return text + "\nassistant:"
    return text + "\n"


def _plain_turn(message: dict[str, Any]) -> str:
    """Only a turn's first line starts at the margin, so its text can't pass for another turn."""
    parts = [message.get("content"), message.get("tool_calls")]
    content = "\n".join(_as_text(part) for part in parts if part)
    turn = f"{message.get('role', 'user')}: {content}"
    return INDENT.join(turn.splitlines(keepends=True))


def _as_text(part: Any) -> str:
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
