"""From a prompt in any of its forms to token ids. One that is too long is refused early."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import ContextError, PromptError
from redraft.format.manifest import Manifest
from redraft.runtime.inputs.messages import read_message
from redraft.runtime.inputs.prompt_fields import is_chat, read_fields
from redraft.runtime.kv_blocks import salt_of
from redraft.runtime.thinking import Phase, Thinking, thinking_after
from redraft.runtime.virtual_tokens import NO_VIRTUAL_TOKENS, VirtualTokens, virtual_tokens

Prompt = str | Sequence[int] | Sequence[Message] | Mapping[str, Any]

NO_TOKENIZER = "This engine was built from a checkpoint with no tokenizer"
# No count of characters shows that a text is too long: a tokenizer may skip any number of spaces,
# and a template may cut a message. This only bounds the work, at about a server's largest request.
MAX_CHARACTERS = 4_000_000
MAX_COUNTED_TOKENS = 262_144  # of a prompt that is only tokenized, and so need not fit
_WINDOW = 16_384  # characters of a long text that are counted at a time
_TOKENS_PER_CUT = 32  # an allowance, since a cut may break a long token into letters


class Encoded(NamedTuple):
    tokens: list[int]
    is_reply: bool  # whether the model begins a message of its own
    thinking: Thinking
    salt: bytes
    virtual: VirtualTokens = NO_VIRTUAL_TOKENS  # which come before `tokens`
    answer_so_far: str = ""  # of a message that the model continues, less its thought

    @property
    def length(self) -> int:
        return self.virtual.length + len(self.tokens)


def encode(
    prompt: Prompt,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    *,
    must_fit: bool = True,
    add_special_tokens: bool = True,  # to a string
) -> Encoded:
    content, options, salt, prefix, embeddings = read_fields(prompt)
    encoder = _Encoder(manifest, tokenizer, must_fit, add_special_tokens)
    tokens, virtual = encoder.tokens(content, options), virtual_tokens(prefix, embeddings, manifest)
    if embeddings is not None and not must_fit:
        raise PromptError("prompt_embeds has no token ids. Give prompt or messages.")
    if must_fit and not tokens and embeddings is None:
        raise PromptError("The prompt is empty. Give at least one token.")
    if (length := virtual.length + len(tokens)) > encoder.most:
        raise encoder.too_long(f"{length:,} tokens with its prefix")
    is_reply, thinking, answer = is_chat(content) and not options.continues, Thinking(), ""
    if tokenizer is not None:
        continued = read_message(content[-1])["content"] if options.continues else None
        thinking = thinking_after(tokens, tokenizer, is_reply=is_reply, continued=continued)
        if continued and thinking.phase is Phase.ANSWERING:
            answer = _answer_in(continued, thinking.closer, tokenizer.decode(tokens[-2:]))
    return Encoded(tokens, is_reply, thinking, virtual.salted(salt_of(salt)), virtual, answer)


def _answer_in(message: str, closer: str, prompt_end: str) -> str:
    if closer and closer in message:
        message = message.rpartition(closer)[2].lstrip("\n")
    return message if prompt_end[-1:].isspace() else message.rstrip()  # a template may trim it


def outside(token: int, manifest: Manifest) -> str:
    return f"the token id {token}, outside the vocabulary (0 to {manifest.vocab_size - 1})."


class _Encoder(NamedTuple):
    manifest: Manifest
    tokenizer: Tokenizer | None
    must_fit: bool
    add_special_tokens: bool

    @property
    def most(self) -> int:
        """Tokens."""
        room = self.manifest.max_seq_len - 1
        return room if self.must_fit else max(room, MAX_COUNTED_TOKENS)

    def tokens(self, prompt: Any, options: ChatOptions) -> list[int]:
        if hasattr(prompt, "tolist"):
            if (size := math.prod(getattr(prompt, "shape", ()))) > self.most:
                raise self.too_long(f"{size:,} tokens")
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise PromptError(
                "A prompt is a string, a list of token ids, a list of chat messages or a dict, not "
                f"{reprlib.repr(prompt)}. generate takes a list of them: [ids] or [messages]."
            )
        is_text = isinstance(prompt, str) or is_chat(prompt)
        tokens = self._of_text(prompt, options) if prompt and is_text else prompt
        if len(tokens) > self.most:
            raise self.too_long(f"{len(tokens):,} tokens")
        for token in tokens:
            if not isinstance(token, numbers.Integral) or isinstance(token, bool):
                shown = reprlib.repr(token)
                raise PromptError(f"The prompt holds {shown}, which is not a token id.")
            if not 0 <= int(token) < self.manifest.vocab_size:
                raise PromptError(f"The prompt holds {outside(int(token), self.manifest)}")
        return [int(token) for token in tokens]

    def _of_text(self, prompt: Any, options: ChatOptions) -> list[int]:
        if (tokenizer := self.tokenizer) is None:
            raise PromptError(f"{NO_TOKENIZER}. Pass the prompt as token ids.")
        characters = max(MAX_CHARACTERS, self.manifest.max_seq_len * tokenizer.longest_token)
        if isinstance(prompt, str):
            self._check_length(prompt, characters, tokenizer)
            return tokenizer.encode(prompt, add_special_tokens=self.add_special_tokens)
        if len(prompt) > self.most:
            raise self.too_long(f"{len(prompt):,} messages")
        messages = [*map(read_message, prompt)]
        _check_size([*messages, options.tools, options.variables], characters)
        text = tokenizer.render_chat(messages, options)
        self._check_length(text, characters, tokenizer)
        tokenizer.check_calls_are_shown(messages, options)
        return tokenizer.encode_chat(messages, text, options)

    def _check_length(self, text: str, characters: int, tokenizer: Tokenizer) -> None:
        """Refuse a text that is far too long, having tokenized little more than would fit."""
        if len(text) > characters:
            raise ContextError(
                f"The prompt has {len(text):,} characters, and the limit is {characters:,}. "
                "Shorten it."
            )
        if len(text) <= max(_WINDOW, 8 * self.manifest.max_seq_len):  # as quick to tokenize whole
            return
        count = 0
        for end in range(_WINDOW, len(text), _WINDOW):
            # What is not Unicode is refused later, with its place in the whole text.
            window = text[end - _WINDOW : end].encode(errors="replace").decode()
            count += len(tokenizer.encode(window, add_special_tokens=False)) - _TOKENS_PER_CUT
            if count > 2 * self.most:
                raise self.too_long(f"{len(text):,} characters")

    def too_long(self, size: str) -> ContextError:
        if not self.must_fit:
            return ContextError(
                f"The prompt has {size}, and at most {self.most:,} tokens are made at once. "
                "Split it."
            )
        return ContextError(
            f"The prompt has {size}, and leaves no room in this engine's max_seq_len of "
            f"{self.manifest.max_seq_len:,} tokens. Shorten it, or rebuild with a larger "
            "--max-seq-len."
        )


def _check_size(waiting: list[Any], most: int) -> None:
    size = 0
    while waiting:  # over every field, since the template may write any of them
        value = waiting.pop()
        size += len(value) if isinstance(value, str | Mapping | list | tuple) else 0
        if size > most:
            raise ContextError(f"The messages have over {most:,} characters. Shorten them.")
        if isinstance(value, Mapping | list | tuple):
            waiting += [*value, *value.values()] if isinstance(value, Mapping) else value
