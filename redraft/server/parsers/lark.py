"""Writing a grammar in llguidance's Lark."""

import re
from collections.abc import Mapping

from redraft.checkpoints.tokenization.call_formats import as_json
from redraft.errors import OptionError
from redraft.runtime.constraints.grammars import MAX_CHARACTERS
from redraft.runtime.constraints.raw_strings import literal
from redraft.runtime.constraints.schema_parts import Schema


class Rules:
    """The rules of one grammar. Equal rules are written once."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the format's tags that are tokens, and so must be written as those."""
        self.tokens = {tag: f"<[{token}]>" for tag, token in token_ids.items()}
        self._names: dict[tuple[str, str], str] = {}  # by their kinds and bodies
        self._lines: list[str] = []
        self._name_count = 0
        self._characters = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def rule(self, body: str) -> str:
        """Return the name of a rule with this body."""
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """Return the name of a terminal, which the lexer takes as one piece."""
        return self._named("TERMINAL", body)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {as_json(schema)}")

    def text(self, text: str, symbols: Mapping[str, str] | None = None) -> str:
        """Quote `text`, except for its tokens and for any keys of `symbols`, which are replaced."""
        replacements = {**self.tokens, **(symbols or {})}
        any_symbol = "|".join(map(re.escape, replacements))
        parts = re.split(f"({any_symbol})", text) if replacements else [text]
        return " ".join(replacements.get(part) or literal(part) for part in parts if part)

    def new_name(self, kind: str = "rule") -> str:
        """Return a name to `define` later, for a rule that may refer to itself."""
        self._name_count += 1
        return f"{kind}_{self._name_count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(self._lines[-1])
        if self._characters > MAX_CHARACTERS:
            raise OptionError(
                f"tools has a grammar of over {MAX_CHARACTERS:,} characters, which is "
                "the limit. Shorten the schemas.",
                param="tools",
            )

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.new_name(kind)
            self.define(self._names[kind, body], body)
        return self._names[kind, body]
