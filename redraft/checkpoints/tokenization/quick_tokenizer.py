"""An engine's tokenizer, without the second that it takes to import transformers."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from redraft.format.paths import for_rust

# The build writes this file only if this class then does all as transformers does.
SUMMARY, PIPELINE = "tokenizer_summary.json", "tokenizer.json"
_SUMMARISED = ("eos_token_id", "unk_token_id", "special_tokens_map", "chat_template")
_PLAIN_OPTIONS = {"tools": None, "tokenize": False, "continue_final_message": False}


def write_summary(folder: Path, tokenizer: Any) -> None:
    (folder / SUMMARY).write_text(json.dumps({key: getattr(tokenizer, key) for key in _SUMMARISED}))


class QuickTokenizer:
    """What we use of transformers' tokenizer. `load_whole` gives that, for all but plain chats."""

    is_fast = True
    chat_template: Any
    special_tokens_map: dict[str, Any]

    def __init__(self, folder: Path, load_whole: Callable[[Any, dict[str, Any]], Any]) -> None:
        vars(self).update(json.loads((folder / SUMMARY).read_bytes()))
        self.backend_tokenizer = inner = tokenizers.Tokenizer.from_file(
            str(for_rust(folder / PIPELINE))
        )
        inner.no_padding()
        inner.no_truncation()
        self.added_tokens_decoder = inner.get_added_tokens_decoder()
        self._load_whole = load_whole

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def encode(self, text: str, *, add_special_tokens: bool, verbose: bool) -> list[int]:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = False, **_: object) -> str:
        return self.backend_tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def convert_ids_to_tokens(self, tokens: Sequence[int]) -> list[str | None]:
        return [*map(self.backend_tokenizer.id_to_token, tokens)]

    def apply_chat_template(
        self, turns: list[dict[str, Any]], *, add_generation_prompt: bool, **options: Any
    ) -> str:
        given = {"add_generation_prompt": add_generation_prompt}
        is_plain = options == _PLAIN_OPTIONS and all(map(_is_plain, turns))
        if is_plain and (template := _compiled(self.chat_template)):
            with suppress(Exception):  # transformers may know what it needs, or words the error
                own = {"messages": turns, "tools": None, "documents": None}
                return template.render(self.special_tokens_map | own | given)
        self.whole.chat_template = self.chat_template
        return self.whole.apply_chat_template(turns, **given, **options)

    @cached_property
    def whole(self) -> Any:
        """Made from what is in memory, since an engine's files may have been replaced by now."""
        return self._load_whole(self.backend_tokenizer, self.special_tokens_map)


def _is_plain(turn: dict[str, Any]) -> bool:
    return turn.keys() == {"role", "content"} and all(type(x) is str for x in turn.values())


class _PublicNamespace(Namespace):
    """A template is a stranger's program, and must not set names that Python gives a meaning."""

    def __init__(self, **values: Any) -> None:
        super().__init__()
        for name, value in values.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.exceptions.SecurityError(name)
        super().__setitem__(name, value)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template | None:
    """What transformers defines in its own way is left out here, so that using it fails."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    del sandbox.globals["dict"]
    sandbox.filters["tojson"] = _left_out  # a template that only names it must still compile
    sandbox.globals["namespace"] = _PublicNamespace
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    with suppress(Exception):  # of any kind, for transformers to word
        return sandbox.from_string(source)
    return None


def _left_out(*given: object, **named: object) -> str:
    raise NotImplementedError
