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
    form: ToolFormat,
    tokenizer: Tokenizer,
    tools: Mapping[str, Schema],
    *,
    required: bool,
    parallel: bool,
    answer: Schema | None,
) -> str:
    """`tools` has the schema of each one's arguments. Unless a call is `required`, the model may
    write JSON that fits `answer` instead, or with no `answer` any text."""
    ids = {tag: tokenizer.added_ids[tag] for tag in form.tags if tag in tokenizer.added_ids}
    varying = {ID: f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"} | {tag: f"<[{i}]>" for tag, i in ids.items()}

    def spelt(text: str, **own: str) -> str:
        known = varying | own
        parts = re.split(f"({'|'.join(map(re.escape, known))})", text)
        return " ".join(known.get(part) or json.dumps(part) for part in parts if part)

    rules, calls = [], []
    for index, (name, schema) in enumerate(tools.items()):
        calls.append(spelt(form.call.replace(NAME, name), **{ARGUMENTS: f"arguments_{index}"}))
        rules.append(f"arguments_{index}: {_json(schema)}")
    more = f"({spelt(form.separator)} call)*" if parallel and form.separator else ""
    rules += [
        f"call: {' | '.join(calls)}",
        f"calls: {spelt(form.start)} call {more} {spelt(form.end)}",
    ]
    prelude = tokenizer.added_ids.get(form.prelude)
    opener = spelt(form.opener) if prelude is None else f"<[{prelude}]>?"
    # A reasoning model leaves a blank line after its thought.
    gap = r'"\n\n"?' if tokenizer.thought_markers else ""
    if required:
        start = f"{gap} {opener} calls"
    elif answer is not None:
        start = f"{gap} ({opener} calls | answer)"
        rules.append(f"answer: {_json(answer)}")
    elif not form.opener:
        start = f"{opener} calls | PROSE"
        rules.append(rf"PROSE: {_ANY_TEXT} & ~/\s*\{{(?s:.*)/")
    else:
        # Prose must not spell the opener either, or the call after it would escape its schema.
        rules.append(f"PROSE: {_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(form.opener)} {_ANY_TEXT})")
        if form.opener in ids:
            start = f"PROSE ({opener} calls)?"
        else:  # as one lexeme, since the lexer would take most of the opener for prose
            start = "PROSE | OPENED calls"
            rules.append(f"OPENED: PROSE {opener}")
    return "\n".join([f"start: {start}", *rules])


def json_rules(each: Sequence[JsonRules], opener: str | None) -> JsonRules:
    """The rules of all the schemas in one grammar. `opener` is None if it allows no prose."""
    numbers: Constants = {}
    for rules in each:
        add_constants(numbers, rules.numbers, "tools")
    has_key_patterns = any(rules.has_key_patterns for rules in each)
    escaped_keys = frozenset().union(*(rules.escaped_keys for rules in each))
    return JsonRules(
        escaped_keys, has_key_patterns, numbers, None if opener is None else opener.encode()
    )


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False)}"
