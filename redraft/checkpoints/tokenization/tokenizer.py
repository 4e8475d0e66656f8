"""A checkpoint's or an engine's tokenizer and chat template."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from redraft.checkpoints.tokenization.call_formats import TOOL_PARSERS, ToolFormat
from redraft.checkpoints.tokenization.chat import PLAIN_CHAT, ChatOptions, ChatTemplate
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.thought_formats import THOUGHT_FORMATS, thought_format_in
from redraft.errors import BuildError, CheckpointError, EngineError, PromptError, RedraftError
from redraft.format.paths import for_rust, system_error
from redraft.jsonfile import clean_view, read_object
from redraft.quiet import quiet_libraries

_SETTINGS = "tokenizer_config.json"
_PIPELINE = "tokenizer.json"  # all that the tokenizers library needs, from normalizer to decoder
_VOCABULARY_FILES = (_PIPELINE, "tokenizer.model", "vocab.json")
_JSON_FILES = (_PIPELINE, _SETTINGS, "vocab.json", "special_tokens_map.json", "added_tokens.json")
_REPAIR = "Download its files again, or save it with transformers' save_pretrained."
_REBUILD = "Rebuild the engine."

# Texts on which to try a tokenizer. The last two have what tokenizers differ on: spaces, digits,
# case, accents, and characters outside the vocabulary.
_PLAIN_WORDS = "How are you"
_ODD_SPACING = " It's  12345.67,\tI'LL say\r\n\n    [x] "
_ODD_CHARACTERS = "caf\u00e9 cafe\u0301 \ufb01 語 😀"
_GREETING = {"role": "user", "content": _PLAIN_WORDS}


class Tokenizer:
    """Wraps transformers' tokenizer, and turns its failures into errors that name a remedy."""

    def __init__(self, folder: Path, inner: Any = None) -> None:
        """Open the tokenizer of the engine in `folder`, or wrap `inner`, which came from there."""
        if inner is None:
            with _explain_failures(EngineError, f"Cannot load the tokenizer in {folder}", _REBUILD):
                inner = _load_from_engine(folder)
        self._inner: Any = inner
        self.end_token: int | None = inner.eos_token_id
        self.size = len(inner)
        added = inner.added_tokens_decoder
        self.special_tokens = {id_: token.content for id_, token in added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.use_template(inner.chat_template)

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters that one token stands for."""
        return max(map(len, self._inner.get_vocab()))

    def use_template(self, template: Any) -> None:
        self._inner.chat_template = template
        self.has_chat_template = bool(template)
        self.use_formats(tool_call_parser=None, reasoning_parser=None)

    def use_formats(self, *, tool_call_parser: str | None, reasoning_parser: str | None) -> None:
        """Name the formats of the model's calls and thoughts. None leaves one to the template."""
        if reasoning_parser is None:
            self.thought_format = thought_format_in(str(self._inner.chat_template))
        else:
            self.thought_format = THOUGHT_FORMATS.get(reasoning_parser)  # "none" has no format
        named_formats = TOOL_PARSERS[tool_call_parser] if tool_call_parser else []
        self._template = ChatTemplate(self._inner, self.thought_format, named_formats)

    @property
    def tool_format(self) -> ToolFormat | None:
        return self._template.tool_format

    def special_tokens_in(self, markers: Iterable[str]) -> set[int]:
        """Return the special tokens that these texts spell."""
        tokens = self.encode(" ".join(markers), add_special_tokens=False)
        return self.special_tokens.keys() & tokens

    @classmethod
    def of_checkpoint(cls, folder: Path, adapter: Path | None = None) -> "Tokenizer | None":
        """Load a checkpoint's tokenizer, or return None if it has none.

        An adapter's own tokenizer or template comes first, as it may have been tuned to that.
        """
        if adapter and _vocabulary_files(adapter):
            folder = adapter
        vocabulary_files = _vocabulary_files(folder)
        if not vocabulary_files:
            return None
        if vocabulary_files == ["vocab.json"] and not (folder / "merges.txt").exists():
            # transformers would make up merges, and so other ids than the model learned.
            raise CheckpointError(f"{folder} has vocab.json but no merges.txt. {_REPAIR}")
        view = folder
        problem = f"Cannot load the tokenizer in {folder}"
        try:
            with clean_view(folder) as view, _explain_failures(CheckpointError, problem, _REPAIR):
                inner = _load_from_checkpoint(view)
                inner.chat_template = _choose_template(inner.chat_template, folder, adapter)
                return cls(folder, inner)
        except CheckpointError as error:
            for name in _JSON_FILES:  # transformers does not say which file is damaged
                if (folder / name).exists():
                    read_object(folder / name, CheckpointError, _REPAIR)
            raise CheckpointError(str(error).replace(str(view), str(folder))) from error.__cause__

    def save(self, folder: Path) -> None:
        """Store this in an engine's folder, and check that the engine will get the same ids."""
        remedy = "Check the checkpoint's tokenizer_config.json."
        with _explain_failures(BuildError, "Cannot write the tokenizer", remedy), quiet_libraries():
            self._inner.save_pretrained(folder)
        difference = self._difference_from(Tokenizer(folder))
        if difference:
            raise BuildError(
                f"Once it is saved, this checkpoint's tokenizer gives other {difference}. Save it "
                "with transformers' save_pretrained, check the result's ids, and build that."
            )

    def chat_fault(self) -> str | None:
        """Return why the chat template cannot take a single user's message, or None if it can."""
        try:
            self.encode_turns([_GREETING])
        except PromptError as error:
            return str(error)
        return None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        with _explain_encoding(text):
            return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def template_reads(self, variable: str, *, with_tools: bool) -> bool:
        return self._template.reads(variable, with_tools=with_tools)

    def render_chat(self, messages: Sequence[Message], options: ChatOptions = PLAIN_CHAT) -> str:
        """The conversation as the model reads it, up to the opening of its reply."""
        if not self.has_chat_template:
            raise PromptError(
                "This model has no chat template. Pass the prompt as a string (--raw)."
            )
        return self._template.render(messages, options)

    def check_calls_are_shown(self, messages: Sequence[Message], options: ChatOptions) -> None:
        self._template.check_calls_are_shown(messages, options)

    def encode_chat(
        self, messages: Sequence[Message], text: str, options: ChatOptions = PLAIN_CHAT
    ) -> list[int]:
        """Encode the `text` that `render_chat` gave. Special tokens in a message stay as text."""
        with _explain_encoding(text):
            guarded_ids = self._template.encode_guarded(messages, options, text)
        return guarded_ids or self.encode(text, add_special_tokens=False)

    def encode_turns(self, messages: Sequence[Message]) -> list[int]:
        """Encode a chat with its template. With no template, the messages become paragraphs."""
        if not self.has_chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        return self.encode_chat(messages, self.render_chat(messages))

    def pipeline(self) -> str:
        """Return the text of tokenizer.json, with no padding or truncation, for another library."""
        if not self._inner.is_fast:
            raise ValueError("it has no tokenizer.json")
        pipeline = json.loads(self._inner.backend_tokenizer.to_str())
        return json.dumps(pipeline | {"padding": None, "truncation": None})

    def vocabulary(self) -> dict[int, str]:
        return {token: piece for piece, token in self._inner.get_vocab().items()}

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return the tokens as the vocabulary writes them, such as "▁Hi" or "<0x0A>"."""
        return self._inner.convert_ids_to_tokens(list(tokens))

    def decode_token(self, token: int) -> str:
        """Decode one token, even a special one. The model's ids past the vocabulary are empty."""
        return self.decode([token], with_special=True) if token < self.size else ""

    def bytes_of(self, token: int) -> bytes:
        """Return what one token adds to a text, which may be a part of a character."""
        text = self.decode_token(token)
        piece = self.pieces([token])[0] or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's token for one byte
            return bytes.fromhex(piece[3:5])
        if "\ufffd" in text and all(letter in self._byte_letters for letter in piece):
            return bytes(self._byte_letters[letter] for letter in piece)
        if piece.startswith("▁"):  # SentencePiece's decoder drops the space at a text's start
            return piece.replace("▁", " ").encode()
        return text.encode()

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        if self._inner.is_fast:
            # This runs at every step, and transformers' wrapper would make it five times as slow.
            backend = self._inner.backend_tokenizer
            return backend.decode(list(tokens), skip_special_tokens=not with_special)
        return self._inner.decode(
            list(tokens), skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _byte_letters(self) -> dict[str, int]:
        """The byte that each letter of a byte-level vocabulary stands for."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {letter: byte for byte, letter in bytes_to_unicode().items()}

    def _difference_from(self, other: "Tokenizer") -> str | None:
        """Return the words for the first thing that `other` does differently, if there is one."""
        # A template may write the time, so this tokenizer is tried both before and after the other.
        before = self._sample_outputs()
        other_outputs = other._sample_outputs()
        after = self._sample_outputs()
        for aspect, output in other_outputs.items():
            if output not in (before[aspect], after[aspect]):
                return aspect
        return None

    def _sample_outputs(self) -> dict[str, object]:
        """Return what two tokenizers must agree on, keyed by the words that name a difference."""
        # A space may or may not be put after an added token, or taken from around it.
        added = sorted(token.content for token in self._inner.added_tokens_decoder.values())
        around_added = "".join(f"{token}[a {token} a" for token in added)
        text_ids = []
        for text in (_PLAIN_WORDS, _ODD_SPACING, _ODD_CHARACTERS, around_added):
            with suppress(PromptError):
                text_ids.append(self.encode(text))
        chat_ids = None
        with suppress(PromptError):
            reply = {"role": "assistant", "content": _ODD_SPACING}
            chat_ids = self.encode_turns([_GREETING, reply, _GREETING])
        return {
            "ids to its tokens": (self._inner.get_vocab(), self.special_tokens, self.end_token),
            "ids to a text": text_ids,
            "text for the same ids": [self.decode(tokens) for tokens in text_ids],
            "ids to a chat": chat_ids,
        }


def end_tokens(named: Sequence[int], tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    """Return the `named` end tokens and the tokenizer's, once each, if the model can write them."""
    tokens = list(named)
    if tokenizer and tokenizer.end_token is not None:
        tokens.append(tokenizer.end_token)
    return [token for token in dict.fromkeys(tokens) if 0 <= token < vocab_size]


def _vocabulary_files(folder: Path) -> list[str]:
    return [name for name in _VOCABULARY_FILES if (folder / name).exists()]


def _choose_template(loaded: Any, folder: Path, adapter: Path | None) -> Any:
    """Prefer an adapter's template, then the one that transformers `loaded`, then a processor's."""
    template = loaded
    if adapter and (adapter / "chat_template.jinja").exists():
        template = (adapter / "chat_template.jinja").read_text(encoding="utf-8-sig")
    # A multimodal checkpoint may keep its template only in its processor's file.
    processor_file = folder / "chat_template.json"
    if not template and processor_file.exists():
        return read_object(processor_file, CheckpointError, _REPAIR)["chat_template"]
    return template


def _load_from_checkpoint(folder: Path) -> Any:
    """Load it as transformers does, unless the class that it names cannot read its vocabulary.

    DeepSeek's byte-level tokenizers name LlamaTokenizer, which makes "Howareyou" of their words.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with quiet_libraries():
        by_class = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        by_class.encode("")  # some faulty settings show only in use
        if _round_trips(by_class) or not (folder / _PIPELINE).exists():
            return by_class
        as_written = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        return as_written if _round_trips(as_written) else by_class


def _load_from_engine(folder: Path) -> Any:
    """Load tokenizer.json just as the build wrote it, wherever that file is enough.

    A model's own class would make the pipeline anew, as the installed transformers sees fit, and
    from settings that are not all saved, such as Llama's `legacy`.
    """
    import transformers

    # Code Llama does need its class, which rearranges a prompt around <FILL_ME>.
    fills_in = "fill_token" in read_object(folder / _SETTINGS, EngineError, _REBUILD)
    loader: Any
    if (folder / _PIPELINE).exists() and not fills_in:
        loader = transformers.PreTrainedTokenizerFast
    else:
        loader = transformers.AutoTokenizer
    with quiet_libraries():
        return loader.from_pretrained(
            for_rust(folder), local_files_only=True, trust_remote_code=False
        )


def _round_trips(inner: Any) -> bool:
    """Whether a few plain words come back from being encoded and decoded."""
    try:
        return _PLAIN_WORDS in inner.decode(inner.encode(_PLAIN_WORDS, verbose=False))
    except Exception:  # as when it has no token for the unknown
        return False


@contextmanager
def _explain_encoding(text: str) -> Iterator[None]:
    """Raise a PromptError if `text` is not valid Unicode, or if the block fails to encode it."""
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(
            f"The prompt is not valid Unicode at character {cause.start}. Pass it as UTF-8."
        ) from cause
    problem = "The tokenizer fails on this prompt"
    with _explain_failures(PromptError, problem, "Pass it as token ids."):
        yield


@contextmanager
def _explain_failures(error: type[RedraftError], problem: str, remedy: str) -> Iterator[None]:
    """Raise `error` in the place of whatever the libraries raise in the block.

    The tokenizers library raises a plain Exception, or a BaseException if its Rust code panics.
    """
    try:
        yield
    except BaseException as cause:
        kind = type(cause).__name__
        is_failure = isinstance(cause, Exception) or kind == "PanicException"
        if not is_failure or isinstance(cause, RedraftError):
            raise
        if error is BuildError and system_error(cause):
            raise  # the build explains every file that it cannot write
        reason = " ".join(str(cause).split())
        raise error(f"{problem} ({kind}: {reason}). {remedy}") from cause
