"""A checkpoint's or an engine's tokenizer and chat template."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from redraft.checkpoints.tokenization.chat import PLAIN_CHAT, ChatOptions, ChatTemplate
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.quick_tokenizer import (
    PIPELINE,
    SUMMARY,
    QuickTokenizer,
    write_summary,
)
from redraft.errors import BuildError, CheckpointError, EngineError, PromptError, RedraftError
from redraft.format.paths import system_error
from redraft.jsonfile import clean_view, read_object
from redraft.quiet import quiet_libraries

_SETTINGS = "tokenizer_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_JSON_FILES = (PIPELINE, _SETTINGS, "vocab.json", "special_tokens_map.json", "added_tokens.json")
_REPAIR = "Download its files again, or save it with transformers' save_pretrained."
_WORDS = "How are you"
# What tokenizers differ on: spaces, digits, case, accents, and characters outside the vocabulary.
_SAMPLES = (_WORDS, " It's  12345.67,\tI'LL say\r\n\n    [x] ", "caf\u00e9 cafe\u0301 \ufb01 語 😀")
_THOUGHT_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_GREETING = [{"role": "user", "content": _WORDS}]


class Tokenizer:
    def __init__(self, folder: Path, inner: Any = None) -> None:
        """Open the tokenizer of the engine in `folder`, or wrap `inner`, which came from there."""
        with _failures(
            EngineError, f"Cannot load the tokenizer in {folder}", "Rebuild the engine."
        ):
            self._inner: Any = _load_stored(folder) if inner is None else inner
        self.end_token: int | None = self._inner.eos_token_id
        self.size = len(self._inner)
        added = self._inner.added_tokens_decoder
        self.special_tokens = {id_: token.content for id_, token in added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.use_template(self._inner.chat_template)

    @cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self._inner.get_vocab()))

    def use_template(self, template: Any) -> None:
        self._inner.chat_template, self.has_chat_template = template, bool(template)
        self._template = ChatTemplate(self._inner)
        # Models that never think may have these tokens too, so the template must know of them.
        pairs = (pair for pair in _THOUGHT_MARKERS if pair[1] in str(template))
        self.thought_markers = next(pairs, None)

    @classmethod
    def of_checkpoint(cls, folder: Path, adapter: Path | None = None) -> "Tokenizer | None":
        """Load a checkpoint's tokenizer, or return None if it has none.

        An adapter's own tokenizer or template comes first, as it may have been tuned to that.
        """
        if adapter and any((adapter / name).exists() for name in _VOCABULARY_FILES):
            folder = adapter
        found = [name for name in _VOCABULARY_FILES if (folder / name).exists()]
        if not found:
            return None
        if found == ["vocab.json"] and not (folder / "merges.txt").exists():
            # transformers would make up merges, and so other ids than the model learned.
            raise CheckpointError(f"{folder} has vocab.json but no merges.txt. {_REPAIR}")
        clean = folder
        try:
            with (
                clean_view(folder) as clean,
                _failures(CheckpointError, f"Cannot load the tokenizer in {folder}", _REPAIR),
            ):
                inner = _load_original(clean)
                if adapter and (tuned := adapter / "chat_template.jinja").exists():
                    inner.chat_template = tuned.read_text(encoding="utf-8-sig")
                # A multimodal checkpoint may keep it only in its processor's file.
                if not inner.chat_template and (kept := folder / "chat_template.json").exists():
                    inner.chat_template = read_object(kept, CheckpointError, _REPAIR)[
                        "chat_template"
                    ]
                return cls(folder, inner)
        except CheckpointError as error:
            for name in _JSON_FILES:  # transformers does not say which file is damaged
                if (folder / name).exists():
                    read_object(folder / name, CheckpointError, _REPAIR)
            raise CheckpointError(str(error).replace(str(clean), str(folder))) from error.__cause__

    def save(self, folder: Path) -> None:
        """Store this in an engine's folder, and prove that the engine will get the same ids."""
        remedy = "Check the checkpoint's tokenizer_config.json."
        with _failures(BuildError, "Cannot write the tokenizer", remedy), quiet_libraries():
            self._inner.save_pretrained(folder)
        (folder / SUMMARY).unlink(missing_ok=True)
        if what := self._difference(stored := Tokenizer(folder)):
            raise BuildError(
                f"Once it is saved, this checkpoint's tokenizer gives other {what}. Save it "
                "with transformers' save_pretrained, check the result's ids, and build that."
            )
        if _is_only_a_pipeline(folder):
            write_summary(folder, stored._inner)
            if self._difference(Tokenizer(folder)):
                (folder / SUMMARY).unlink()

    def chat_fault(self) -> str | None:
        """Why the chat template cannot take a user's one message, if it cannot."""
        try:
            self.encode_turns(_GREETING)
        except PromptError as error:
            return str(error)
        return None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        with _reading(text):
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
        """The ids of `text`, from `render_chat`. A special token that a message spells is text."""
        with _reading(text):
            guarded = self._template.encode_as_text(messages, options, text)
        return guarded or self.encode(text, add_special_tokens=False)

    def encode_turns(self, messages: Sequence[Message]) -> list[int]:
        """In the chat template, or with none as paragraphs for the model to continue."""
        if not self.has_chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        return self.encode_chat(messages, self.render_chat(messages))

    def pipeline(self) -> str:
        """As tokenizer.json would hold it, for another library to read."""
        if not self._inner.is_fast:
            raise ValueError("it has no tokenizer.json")
        whole = json.loads(self._inner.backend_tokenizer.to_str())
        return json.dumps(whole | {"padding": None, "truncation": None})

    def vocabulary(self) -> dict[int, str]:
        return {token: piece for piece, token in self._inner.get_vocab().items()}

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """As the vocabulary writes them."""
        return self._inner.convert_ids_to_tokens(list(tokens))

    def spell(self, token: int) -> str:
        """One token as text, even a special one."""
        return self._inner.decode([token]) if token < self.size else ""

    def bytes_of(self, token: int) -> bytes:
        """What one token adds to a text, which may be a part of a character."""
        text, piece = self.spell(token), self.pieces([token])[0] or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "\ufffd" in text and all(letter in self._byte_letters for letter in piece):
            return bytes(self._byte_letters[letter] for letter in piece)
        # SentencePiece's decoder drops the space that a text begins with.
        return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return self._inner.decode(
            list(tokens), skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _byte_letters(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {letter: byte for byte, letter in bytes_to_unicode().items()}

    def _difference(self, other: "Tokenizer") -> str | None:
        # Twice, since a template may write the time.
        before, its, after = self._evidence(), other._evidence(), self._evidence()
        return next((what for what in its if its[what] not in (before[what], after[what])), None)

    def _evidence(self) -> dict[str, object]:
        """What two tokenizers must agree on, by the words that name a difference."""
        # A space may or may not be put after an added token, or taken from around it.
        added = sorted(token.content for token in self._inner.added_tokens_decoder.values())
        samples = (*_SAMPLES, "".join(f"{token}[a {token} a" for token in added))
        texts, chat = [], None
        for sample in samples:
            with suppress(PromptError):
                texts.append(self.encode(sample))
        with suppress(PromptError):
            reply = {"role": "assistant", "content": _SAMPLES[1]}
            chat = self.encode_turns([*_GREETING, reply, *_GREETING])
        return {
            "ids to its tokens": (self._inner.get_vocab(), self.special_tokens, self.end_token),
            "ids to a text": texts,
            "text for the same ids": [self.decode(tokens) for tokens in texts],
            "ids to a chat": chat,
        }


def end_tokens(named: Sequence[int], tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    """The configs' end tokens and the tokenizer's, once each, less those the model cannot write."""
    every = [*named, tokenizer.end_token if tokenizer else None]
    return [t for t in dict.fromkeys(every) if t is not None and 0 <= t < vocab_size]


def _load_original(folder: Path) -> Any:
    """As transformers loads it, unless that is with a class that cannot read its vocabulary.

    DeepSeek's byte-level tokenizers name LlamaTokenizer, which makes "Howareyou" of their words.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with quiet_libraries():
        named = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        named.encode("")  # some faulty settings show only in use
        if _keeps_words(named) or not (folder / PIPELINE).exists():
            return named
        as_written = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        return as_written if _keeps_words(as_written) else named


def _load_stored(folder: Path) -> Any:
    """The pipeline just as the build wrote it. A model's own class would make it anew, from
    settings that are not all saved (Llama's `legacy`), and as the installed transformers sees fit.
    """
    if (folder / SUMMARY).exists():
        return QuickTokenizer(folder, _around)
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loader: Any = PreTrainedTokenizerFast if _is_only_a_pipeline(folder) else AutoTokenizer
    with quiet_libraries():
        return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _is_only_a_pipeline(folder: Path) -> bool:
    # Code Llama's class does more: it rearranges a prompt around <FILL_ME>.
    fills = "fill_token" in read_object(folder / _SETTINGS, EngineError, "Rebuild the engine.")
    return (folder / PIPELINE).exists() and not fills


def _around(pipeline: Any, special_tokens: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    with quiet_libraries():
        return PreTrainedTokenizerFast(tokenizer_object=pipeline, **special_tokens)


def _keeps_words(inner: Any) -> bool:
    with suppress(Exception):  # as when it has no token for the unknown
        return _WORDS in inner.decode(inner.encode(_WORDS, verbose=False))
    return False


@contextmanager
def _reading(text: str) -> Iterator[None]:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(
            f"The prompt is not valid Unicode at character {cause.start}. Pass it as UTF-8."
        ) from cause
    with _failures(PromptError, "The tokenizer fails on this prompt", "Pass it as token ids."):
        yield


@contextmanager
def _failures(error: type[RedraftError], what: str, remedy: str) -> Iterator[None]:
    """The tokenizers library raises a plain Exception, or for a panic a BaseException."""
    try:
        yield
    except BaseException as cause:
        kind = type(cause).__name__
        is_failure = isinstance(cause, Exception) or kind == "PanicException"
        if not is_failure or isinstance(cause, RedraftError):
            raise
        if error is BuildError and system_error(cause):
            raise  # for the build to explain, as it does any file that it cannot write
        raise error(f"{what} ({kind}: {' '.join(str(cause).split())}). {remedy}") from cause
