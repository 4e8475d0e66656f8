"""From a prompt in any of its forms to token ids. One that is too long is refused early."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.history import without_harmony_headers
from redraft.checkpoints.tokenization.thought_formats import HARMONY
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import ContextError, PromptError
from redraft.format.manifest import Manifest
from redraft.runtime.inputs.messages import read_message
from redraft.runtime.inputs.prompt_fields import is_chat, read_fields
from redraft.runtime.kv_manager.prefixes import salt_of
from redraft.runtime.thinking import Phase, Thinking, thinking_after
from redraft.runtime.virtual_tokens import NO_VIRTUAL_TOKENS, VirtualTokens, virtual_tokens

Prompt = str | Sequence[int] | Sequence[Message] | Mapping[str, Any]

NO_TOKENIZER = "This engine was built from a checkpoint with no tokenizer"
# No count of characters shows that a text is too long: a tokenizer may skip any number of spaces,
# and a template may cut a message. This only bounds the work, at about a server's largest request.
MAX_CHARACTERS = 4_000_000
MAX_COUNTED_TOKENS = 262_144  # of a prompt that is only tokenized, and so need not fit
_WINDOW = 16_384  # the characters of a long text whose tokens are counted at a time
_TOKENS_PER_CUT = 32  # not counted, since a window's edge may break a long token into letters


class Encoded(NamedTuple):
    """A prompt's tokens, and what else the engine must know of it."""

    tokens: list[int]
    is_reply: bool  # whether the model begins a chat message of its own
    thinking: Thinking  # at the prompt's end
    salt: bytes  # only prompts with the same salt share cached prefixes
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
    must_fit: bool = True,  # False for a prompt that is only tokenized, and will not be run
    add_special_tokens: bool = True,  # to a string. A chat has only those of its template
) -> Encoded:
    fields = read_fields(prompt)
    encoder = _PromptEncoder(
        manifest, tokenizer, must_fit=must_fit, add_special_tokens=add_special_tokens
    )
    tokens = encoder.tokenize(fields.content, fields.options)
    virtual = virtual_tokens(fields.prefix, fields.embeddings, manifest)
    if fields.embeddings is not None and not must_fit:
        raise PromptError("prompt_embeds has no token ids. Give prompt or messages.")
    if must_fit and not tokens and fields.embeddings is None:
        raise PromptError("The prompt is empty. Give at least one token.")
    length = virtual.length + len(tokens)
    if length > encoder.max_tokens:
        raise encoder.too_long(f"{length:,} tokens with its prefix")

    is_reply = is_chat(fields.content) and not fields.options.continues
    thinking = Thinking()
    answer_so_far = ""
    if tokenizer is not None:
        continued = None  # the text of the last message, if the model is to continue it
        if fields.options.continues:
            continued = read_message(fields.content[-1])["content"]
        thinking = thinking_after(tokens, tokenizer, is_reply=is_reply, continued=continued)
        if continued and thinking.phase is Phase.ANSWERING:
            prompt_end = tokenizer.decode(tokens[-2:])
            answer_so_far = _answer_in(continued, thinking.closer, prompt_end)
    return Encoded(
        tokens=tokens,
        is_reply=is_reply,
        thinking=thinking,
        salt=virtual.salted(salt_of(fields.salt)),
        virtual=virtual,
        answer_so_far=answer_so_far,
    )


def _answer_in(message: str, thought_closer: str, prompt_end: str) -> str:
    """The part of a message that follows its thought, as the prompt has it."""
    if thought_closer and thought_closer in message:
        message = message.rpartition(thought_closer)[2].lstrip("\n")
    template_kept_spaces = prompt_end[-1:].isspace()
    return message if template_kept_spaces else message.rstrip()


def describe_unknown_token(token: int, manifest: Manifest) -> str:
    """The end of an error's sentence about a token id that the model does not have."""
    return f"the token id {token}, outside the vocabulary (0 to {manifest.vocab_size - 1})."


class _PromptEncoder:
    """Tokenizes a prompt, and checks its size before each step that could take long."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer | None,
        *,
        must_fit: bool,
        add_special_tokens: bool,
    ) -> None:
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._must_fit = must_fit
        self._add_special_tokens = add_special_tokens
        room = manifest.max_seq_len - 1  # at least one token must be left for the answer
        self.max_tokens = room if must_fit else max(room, MAX_COUNTED_TOKENS)

    def tokenize(self, content: Any, options: ChatOptions) -> list[int]:
        """`content` is a string, chat messages or token ids. Anything else is refused."""
        if hasattr(content, "tolist"):  # an array or a tensor
            size = math.prod(getattr(content, "shape", ()))
            if size > self.max_tokens:
                raise self.too_long(f"{size:,} tokens")
            content = content.tolist()
        if not isinstance(content, Sequence) or isinstance(content, bytes):
            raise PromptError(
                "A prompt is a string, a list of token ids, a list of chat messages or a dict, not "
                f"{reprlib.repr(content)}. generate takes a list of them: [ids] or [messages]."
            )
        if not content:
            return []
        if isinstance(content, str):
            return self._checked_ids(self._tokenize_string(content))
        if is_chat(content):
            return self._checked_ids(self._tokenize_chat(content, options))
        return self._checked_ids(content)

    def too_long(self, size: str) -> ContextError:
        """The error for a prompt of this size, such as "5,000 tokens"."""
        if not self._must_fit:
            return ContextError(
                f"The prompt has {size}, and at most {self.max_tokens:,} tokens are made at once. "
                "Split it."
            )
        return ContextError(
            f"The prompt has {size}, and leaves no room in this engine's max_seq_len of "
            f"{self._manifest.max_seq_len:,} tokens. Shorten it, or rebuild with a larger "
            "--max-seq-len."
        )

    def _checked_ids(self, tokens: Sequence[Any]) -> list[int]:
        if len(tokens) > self.max_tokens:
            raise self.too_long(f"{len(tokens):,} tokens")
        vocab_size = self._manifest.vocab_size
        for token in tokens:
            if not isinstance(token, numbers.Integral) or isinstance(token, bool):
                raise PromptError(
                    f"The prompt holds {reprlib.repr(token)}, which is not a token id."
                )
            if not 0 <= int(token) < vocab_size:
                raise PromptError(
                    f"The prompt holds {describe_unknown_token(int(token), self._manifest)}"
                )
        return [int(token) for token in tokens]

    def _tokenize_string(self, text: str) -> list[int]:
        tokenizer = self._required_tokenizer()
        self._check_text_length(text, tokenizer)
        return tokenizer.encode(text, add_special_tokens=self._add_special_tokens)

    def _tokenize_chat(self, chat: Sequence[Any], options: ChatOptions) -> list[int]:
        tokenizer = self._required_tokenizer()
        if len(chat) > self.max_tokens:
            raise self.too_long(f"{len(chat):,} messages")
        messages = [read_message(message) for message in chat]
        _check_chat_size(messages, options, self._max_characters(tokenizer))
        if tokenizer.thought_format == HARMONY:
            messages = without_harmony_headers(messages)
        text = tokenizer.render_chat(messages, options)
        self._check_text_length(text, tokenizer)
        tokenizer.check_calls_are_shown(messages, options)
        return tokenizer.encode_chat(messages, text, options)

    def _required_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise PromptError(f"{NO_TOKENIZER}. Pass the prompt as token ids.")
        return self._tokenizer

    def _max_characters(self, tokenizer: Tokenizer) -> int:
        return max(MAX_CHARACTERS, self._manifest.max_seq_len * tokenizer.longest_token)

    def _check_text_length(self, text: str, tokenizer: Tokenizer) -> None:
        """Refuse a text that is far too long, having tokenized little more than would fit."""
        max_characters = self._max_characters(tokenizer)
        if len(text) > max_characters:
            raise ContextError(
                f"The prompt has {len(text):,} characters, and the limit is {max_characters:,}. "
                "Shorten it."
            )
        if len(text) <= max(_WINDOW, 8 * self._manifest.max_seq_len):
            return  # It is as quick to tokenize the whole.
        token_count = 0
        for end in range(_WINDOW, len(text), _WINDOW):
            # What is not Unicode is refused later, with its position in the whole text.
            window = text[end - _WINDOW : end].encode(errors="replace").decode()
            token_count += len(tokenizer.encode(window, add_special_tokens=False)) - _TOKENS_PER_CUT
            if token_count > 2 * self.max_tokens:
                raise self.too_long(f"{len(text):,} characters")


def _check_chat_size(messages: list[Message], options: ChatOptions, max_characters: int) -> None:
    """Count the characters in every field, since the template may write any of them.

    An entry of a list or a dict counts as one too, so a list that holds itself is refused.
    """
    pending: list[Any] = [*messages, options.tools, options.variables]
    size = 0
    while pending:
        value = pending.pop()
        if isinstance(value, str | Mapping | list | tuple):
            size += len(value)
        if size > max_characters:
            raise ContextError(
                f"The messages have over {max_characters:,} characters. Shorten them."
            )
        if isinstance(value, Mapping):
            pending += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
