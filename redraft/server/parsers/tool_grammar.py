"""The Lark grammar of an answer that may, or must, call tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.constraints.json_rules import Constants, JsonRules
from redraft.runtime.constraints.large_numbers import add_constants
from redraft.server.parsers.tool_formats import ARGUMENTS, ID, ID_LENGTH, NAME, ToolFormat

Schema = dict[str, Any]
_ANY_TEXT = "/(?s:.*)/"


def tool_grammar(
    tool_format: ToolFormat,
    tokenizer: Tokenizer,
    tools: Mapping[str, Schema],
    *,
    required: bool,
    parallel: bool,
    answer: Schema | None,
) -> str:
    """Return the grammar. `tools` maps each tool's name to the schema of its arguments.

    Unless a call is `required`, the model may instead write JSON that fits `answer`, or any text
    if `answer` is None. With `parallel`, it may make several calls.
    """
    # A tag that is a token of its own must be written as that token, which Lark spells <[id]>.
    symbols = {ID: f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"}
    for tag in tool_format.tags:
        if tag in tokenizer.added_ids:
            symbols[tag] = f"<[{tokenizer.added_ids[tag]}]>"
    rules = _call_rules(tool_format, tools, symbols, parallel=parallel)

    if tool_format.prelude in tokenizer.added_ids:
        opener = f"<[{tokenizer.added_ids[tool_format.prelude]}]>?"
    else:
        opener = _to_lark(tool_format.opener, symbols)
    # A reasoning model leaves a blank line after its thought.
    gap = r'"\n\n"?' if tokenizer.thought_markers else ""

    if required:
        start = f"{gap} {opener} calls"
    elif answer is not None:
        start = f"{gap} ({opener} calls | answer)"
        rules.append(f"answer: {_json_rule(answer)}")
    elif not tool_format.opener:
        # Only its first brace tells a call from prose, so prose must not begin with one.
        start = f"{opener} calls | PROSE"
        rules.append(rf"PROSE: {_ANY_TEXT} & ~/\s*\{{(?s:.*)/")
    else:
        # Prose must not spell the opener, or the call after it would escape its schema.
        opener_text = json.dumps(tool_format.opener)
        rules.append(f"PROSE: {_ANY_TEXT} & ~({_ANY_TEXT} {opener_text} {_ANY_TEXT})")
        if tool_format.opener in tokenizer.added_ids:
            start = f"PROSE ({opener} calls)?"
        else:
            # The two are one lexeme, since the lexer would take most of the opener for prose.
            start = "PROSE | OPENED calls"
            rules.append(f"OPENED: PROSE {opener}")
    return "\n".join([f"start: {start}", *rules])


def merge_json_rules(all_rules: Sequence[JsonRules], opener: str | None) -> JsonRules:
    """Return one set of rules for all the schemas in a grammar.

    `opener` is the text that ends the prose and begins the JSON, or None if there is no prose.
    """
    numbers: Constants = {}
    for rules in all_rules:
        add_constants(numbers, rules.numbers, "tools")
    return JsonRules(
        escaped_keys=frozenset(key for rules in all_rules for key in rules.escaped_keys),
        has_key_patterns=any(rules.has_key_patterns for rules in all_rules),
        numbers=numbers,
        opener=None if opener is None else opener.encode(),
    )


def _call_rules(
    tool_format: ToolFormat,
    tools: Mapping[str, Schema],
    symbols: dict[str, str],
    *,
    parallel: bool,
) -> list[str]:
    """Return the rule `calls`, which is all that follows the opener, and the rules that it uses."""
    rules = []
    alternatives = []
    for index, (name, schema) in enumerate(tools.items()):
        arguments_rule = f"arguments_{index}"
        rules.append(f"{arguments_rule}: {_json_rule(schema)}")
        call = tool_format.call.replace(NAME, name)
        alternatives.append(_to_lark(call, symbols | {ARGUMENTS: arguments_rule}))
    rules.append(f"call: {' | '.join(alternatives)}")

    more_calls = ""
    if parallel and tool_format.separator:
        more_calls = f"({_to_lark(tool_format.separator, symbols)} call)*"
    start = _to_lark(tool_format.start, symbols)
    end = _to_lark(tool_format.end, symbols)
    rules.append(f"calls: {start} call {more_calls} {end}")
    return rules


def _to_lark(text: str, symbols: Mapping[str, str]) -> str:
    """Quote `text`, except that each key of `symbols` in it is replaced by its Lark expression."""
    any_symbol = "|".join(re.escape(symbol) for symbol in symbols)
    parts = re.split(f"({any_symbol})", text)
    return " ".join(symbols.get(part) or json.dumps(part) for part in parts if part)


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False)}"
