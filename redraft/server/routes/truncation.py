"""truncation: "auto", which drops a chat's oldest turns until it leaves room for an answer."""

from bisect import bisect_left
from functools import cache

from redraft.errors import ContextError
from redraft.server.model import ServedModel
from redraft.server.protocol.objects import Json
from redraft.server.routes.chat_prompt import ChatInput, PreparedChat, prepare_chat

_INSTRUCTION_ROLES = ("system", "developer")


def prepare_truncated(chat: ChatInput, model: ServedModel, max_tokens: int | None) -> PreparedChat:
    """Keep as much as leaves room for `max_tokens`, or else as little as can be kept.

    The answer is given at most half of the context, and a quarter if it has no limit.
    """
    context = model.manifest.max_seq_len
    answer_room = min(max_tokens, context // 2) if max_tokens else context // 4

    @cache
    def prepare_from(start: int) -> PreparedChat:
        return prepare_chat(chat._replace(messages=_kept_from(chat.messages, start)), model)

    def leaves_room(start: int) -> bool:
        try:
            return prepare_from(start).prompt.length + answer_room <= context
        except ContextError:
            return False

    if leaves_room(0):
        return prepare_from(0)
    starts = _turn_starts(chat.messages)
    # The last start is not searched: it is used if no other will do, or its prompt is refused.
    first_that_fits = bisect_left(starts, True, hi=len(starts) - 1, key=leaves_room)
    return prepare_from(starts[first_that_fits])


def _turn_starts(messages: list[Json]) -> list[int]:
    """Return the indexes at which the history may begin without parting a call from its result."""
    starts = [0]
    for index in range(1, len(messages)):
        role = messages[index]["role"]
        follows_results = messages[index - 1]["role"] == "tool"
        if role == "user" or (role == "assistant" and follows_results):
            starts.append(index)
    return starts


def _kept_from(messages: list[Json], start: int) -> list[Json]:
    """Drop the messages before `start`, but for the instructions and the task under way there."""
    task = None
    if start > 0 and messages[start]["role"] == "assistant":
        user_indexes = (index for index in range(start) if messages[index]["role"] == "user")
        task = max(user_indexes, default=None)
    return [
        message
        for index, message in enumerate(messages)
        if index >= start or index == task or message["role"] in _INSTRUCTION_ROLES
    ]
