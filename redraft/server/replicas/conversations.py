"""Which requests belong together, so that Ray's router sends them where their prefix is cached."""

import hashlib
from itertools import takewhile

from pydantic_core import from_json

# A bare prompt is known by this many characters or tokens. Fewer gain little from the cache.
_OPENING_LENGTH = 128


def conversation_key(body: bytes) -> str | None:
    """Return a key that every turn of a conversation shares, or None if the body shows none."""
    try:
        fields = from_json(body)
        opening = fields.get("prompt_cache_key") or _opening(fields)
        return hashlib.sha256(repr(opening).encode()).hexdigest() if opening else None
    except (ValueError, TypeError, AttributeError):  # the replica will say what is wrong
        return None


def _opening(fields: dict[str, object]) -> object:
    """Return what later turns repeat: the messages before the first answer, or a prompt's start."""
    messages = fields.get("messages") or fields.get("input")
    if isinstance(messages, str):
        return [messages]
    if isinstance(messages, list):
        # In /v1/responses, an answer's reasoning and its tool calls are items with no role.
        before_answer = takewhile(
            lambda item: item.get("role") not in ("assistant", None), messages
        )
        return [message.get("content") for message in before_answer]
    prompt = fields.get("prompt")
    return prompt[:_OPENING_LENGTH] if isinstance(prompt, str | list) else None
