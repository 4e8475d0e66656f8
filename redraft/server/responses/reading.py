"""From a request for a response to a chat."""

from collections.abc import Sequence
from typing import Any

from redraft.server.protocol.formats import only_format
from redraft.server.protocol.messages import texts_of, turn
from redraft.server.protocol.objects import Json
from redraft.server.responses.body import CallItem, ReasoningItem, ResponsesBody, ResultItem
from redraft.server.routes.chats import Chat, prepare
from redraft.server.routes.reading import PendingCall, chat_call, reading
from redraft.server.served import Served


def read_response(data: bytes, served: Served) -> tuple[PendingCall, Json]:
    """Also return the settings that a response repeats."""
    with reading(data, ResponsesBody, served, "input") as body:
        instructions = [turn("system", body.instructions)] if body.instructions else []
        effort = body.reasoning.effort if body.reasoning else None
        chat = Chat(
            instructions + _turns(body.input),
            body.tools,
            body.tool_choice,
            body.parallel_tool_calls,
            effort,
            "reasoning.effort",
        )
        wanted = only_format(body.text.format if body.text else None, body.structured_outputs)
        prepared = prepare(chat, body, body.cache_salt, wanted, served)
        call = chat_call(body, prepared, served, body.max_output_tokens, {}, 1)
    text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
    if text.get("format", {}).get("type") != "json_schema":
        text = {"format": {"type": text.get("format", {}).get("type", "text")}}
    return call, {
        "instructions": body.instructions,
        "reasoning": {"effort": effort},
        "text": text,
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "store": False,
    }


def _turns(items: Sequence[Any]) -> list[Json]:
    """The reasoning, the message and the calls of one answer are items apart, but one turn."""
    turns: list[Json] = []
    for item in items:
        last = turns[-1] if turns and turns[-1]["role"] == "assistant" else None
        if isinstance(item, CallItem):
            if last is None:
                turns.append(last := turn("assistant", ""))
            last.setdefault("tool_calls", []).append(item.call(item.call_id))
        elif isinstance(item, ResultItem):
            output = "\n".join(texts_of(item.output))
            turns.append(turn("tool", output, name=item.name, tool_call_id=item.call_id))
        elif not (text := "\n".join(texts_of(item.content))) and isinstance(item, ReasoningItem):
            continue
        elif isinstance(item, ReasoningItem):
            turns.append(turn("assistant", "", reasoning=text))
        elif item.role == "assistant" and last is not None and not last["content"]:
            last["content"] = text
        else:
            turns.append(turn(item.role, text))
    return turns
