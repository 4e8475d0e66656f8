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
        return [_texts(messages)]
    if isinstance(messages, list):
        # In /v1/responses, an answer's reasoning and its tool calls are items with no role.
        before_answer = takewhile(
            lambda item: item.get("role") not in ("assistant", None), messages
        )
        return [_texts(message.get("content")) for message in before_answer]
    prompt = fields.get("prompt")
    return prompt[:_OPENING_LENGTH] if isinstance(prompt, str | list) else None


def _texts(content: object) -> list[object]:
    """Return only the text of each part. Clients move a part's cache_control at every turn."""
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part for part in parts]
