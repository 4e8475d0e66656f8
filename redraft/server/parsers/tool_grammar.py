"""The Lark grammar of an answer that may, or must, call tools."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from redraft.checkpoints.tokenization.call_formats import (
    ARGUMENTS,
    HARMONY_RECIPIENT,
    ID,
    ID_LENGTH,
    NAME,
    ToolFormat,
)
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.constraints.branches import BranchFinder
from redraft.runtime.constraints.json_rules import Constants, JsonRules
from redraft.runtime.constraints.large_numbers import add_constants
from redraft.runtime.constraints.raw_strings import ANY_TEXT, literal, without
from redraft.runtime.constraints.schemas import Enforced
from redraft.server.parsers.lark import Rules
from redraft.server.parsers.tool_formats import SYNTAXES

_NEXT_MESSAGE = "<|end|><|start|>"  # in harmony


class ToolGrammar(NamedTuple):
    lark: str
    json_rules: JsonRules | None  # which the host enforces


def tool_grammar(
    tool_format: ToolFormat,
    tokenizer: Tokenizer,
    tools: Mapping[str, Enforced],
    *,
    required: bool,
    parallel: bool,
    answer: Enforced | None,
) -> ToolGrammar:
    """Return the grammar. `tools` maps each tool's name to the schema of its arguments.

    Unless a call is `required`, the model may instead write JSON that fits `answer`, or any text
    if `answer` is None. With `parallel`, it may make several calls.
    """
    tags = [*tool_format.tags, tool_format.prelude]
    rules = Rules({tag: tokenizer.added_ids[tag] for tag in tags if tag in tokenizer.added_ids})
    has_tag = tool_format.opener or tool_format.answer_header
    if answer is not None and not has_tag:
        calls = _call_as_object(tools, rules)
    else:
        calls = _calls(tool_format, tools, rules, parallel=parallel)
    if tool_format.prelude in rules.tokens:
        opener = f"{rules.tokens[tool_format.prelude]}?"
    else:
        opener = rules.text(tool_format.opener)
    answer_header = rules.text(tool_format.answer_header)
    # A reasoning model leaves a line break or two after its thought.
    gap = r"/\n{1,2}/?" if tokenizer.thought_format and not answer_header else ""

    if required:
        start = f"{gap} {opener} {calls}"
    elif answer is not None:
        start = f"{gap} ({opener} {calls} | {answer_header} {rules.json(answer.schema)})"
    elif answer_header:
        prose = rules.terminal(f"{ANY_TEXT} & {without(literal(_NEXT_MESSAGE))}")
        start = f"{calls} | {answer_header} {prose}"
    elif not tool_format.opener:
        # Only its first brace tells a call from prose, so prose must not begin with one.
        prose = rules.terminal(rf"{ANY_TEXT} & ~/\s*\{{(?s:.*)/")
        start = f"{opener} {calls} | {prose}"
    else:
        start = _prose_then_calls(tool_format, calls, rules)
    rules.define("start", start)

    allows_prose = not required and answer is None
    return ToolGrammar(str(rules), _json_rules(tool_format, tools, answer, allows_prose))


def _calls(
    tool_format: ToolFormat, tools: Mapping[str, Enforced], rules: Rules, *, parallel: bool
) -> str:
    """Return the rule for all that follows the opener."""
    spellings = [spelling for spelling in (tool_format.call, tool_format.other_call) if spelling]
    alternatives = []
    for name, enforced in tools.items():
        finder = BranchFinder(enforced.schema, f"tools.{name}.parameters")
        if tool_format.syntax != "json" and enforced.rules.numbers:
            raise finder.refusal("an integer constant beyond 2^53")
        try:
            arguments = SYNTAXES[tool_format.syntax].rule(finder, rules)
        except RecursionError:
            raise finder.refusal("values that are nested too deeply") from None
        symbols = {ID: f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/", ARGUMENTS: arguments}
        alternatives += [rules.text(each.replace(NAME, name), symbols) for each in spellings]
    call = rules.rule(" | ".join(alternatives))

    more_calls = ""
    if parallel and tool_format.separator:
        more_calls = f"({rules.text(tool_format.separator)} {call})*"
    start = rules.text(tool_format.start)
    end = rules.text(tool_format.end)
    return rules.rule(f"{start} {call} {more_calls} {end}")


def _call_as_object(tools: Mapping[str, Enforced], rules: Rules) -> str:
    """Return the rule for Llama 3's call, where an answer in JSON may take its place.

    Both begin with a brace, so the lexer can keep both open only if the call is a schema too.
    """
    alternatives = []
    for name, enforced in tools.items():
        call = {
            "type": "object",
            "properties": {"name": {"const": name}, "parameters": enforced.schema},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        finder = BranchFinder(enforced.schema, f"tools.{name}.parameters")
        settings = {"x-guidance": enforced.schema["x-guidance"]}
        alternatives.append(rules.json(finder.standalone(call) | settings))
    return rules.rule(" | ".join(alternatives))


def _prose_then_calls(tool_format: ToolFormat, calls: str, rules: Rules) -> str:
    # Prose must not spell an opener, or the call after it would escape its schema.
    openers = [opener for opener in (tool_format.opener, tool_format.bare_opener) if opener]
    prose = rules.terminal(" & ".join([ANY_TEXT, *(without(literal(each)) for each in openers)]))
    opener = rules.text(tool_format.opener)
    if tool_format.opener in rules.tokens:
        return f"{prose} ({opener} {calls})?"
    # The two are one lexeme, since the lexer would take most of the opener for prose.
    return f"{prose} | {rules.terminal(f'{prose} {opener}')} {calls}"


def _json_rules(
    tool_format: ToolFormat,
    tools: Mapping[str, Enforced],
    answer: Enforced | None,
    allows_prose: bool,
) -> JsonRules | None:
    """Return one set of rules for all the JSON in the grammar."""
    if tool_format.syntax != "json":
        # They would misread the unquoted strings in a call, so they hold only in an answer.
        return replace(answer.rules, opener=b"") if answer else None

    all_rules = [enforced.rules for enforced in (*tools.values(), answer) if enforced]
    numbers: Constants = {}
    for rules in all_rules:
        add_constants(numbers, rules.numbers, "tools")
    opener = HARMONY_RECIPIENT if tool_format.answer_header else tool_format.opener
    return JsonRules(
        escaped_keys=frozenset(key for rules in all_rules for key in rules.escaped_keys),
        has_key_patterns=any(rules.has_key_patterns for rules in all_rules),
        numbers=numbers,
        opener=opener.encode() if allows_prose else None,
    )
