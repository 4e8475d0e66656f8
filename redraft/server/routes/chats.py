"""From a chat, its tools and its format to a prompt, a constraint and a way to parse the answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from redraft.errors import OptionError
from redraft.runtime.constraints.schemas import enforce
from redraft.runtime.inputs.encoding import Encoded, encode
from redraft.server.parsers.answers import Expected
from redraft.server.parsers.tool_formats import ToolFormat, tool_format_of
from redraft.server.parsers.tool_grammar import json_rules, tool_grammar
from redraft.server.protocol.bodies import Templated
from redraft.server.protocol.formats import Format
from redraft.server.protocol.objects import Json
from redraft.server.protocol.tools import Choice, Function, read_choice
from redraft.server.served import Served


class Chat(NamedTuple):
    """What /v1/chat/completions and /v1/responses each spell in their own way."""

    turns: list[Json]
    tools: Sequence[Function] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    effort: str | None = None
    effort_field: str = "reasoning_effort"
    shows_reasoning: bool = True


class Prepared(NamedTuple):
    prompt: Encoded
    constraint: Format | None
    expected: Expected


def prepare(
    chat: Chat, body: Templated, salt: str | None, wanted: Format | None, served: Served
) -> Prepared:
    choice = read_choice(chat.tool_choice, chat.tools)
    if not choice.tools:  # a model that has not seen them does not call them
        chat = chat._replace(tools=())
    elif body.continue_final_message and choice.required:
        raise OptionError("tool_choice cannot force a call with continue_final_message. Drop one.")
    form = tool_format_of(served.tokenizer) if choice.tools else None
    prompt = prompt_of(chat, body, served) | {"cache_salt": salt}
    encoded = encode(prompt, served.manifest, served.tokenizer)
    if form:
        encoded = encoded._replace(thinking=encoded.thinking._replace(call_opener=form.opener))
    names = {tool.name for tool in choice.tools}
    expected = Expected(encoded.thinking, chat.shows_reasoning, form, names, wanted is None)
    constraint = _constraint(chat, choice, form, wanted, served) if form else wanted
    return Prepared(encoded, constraint, expected)


def prompt_of(chat: Chat, body: Templated, served: Served) -> Json:
    if body.add_generation_prompt == body.continue_final_message:
        raise OptionError(
            "add_generation_prompt must be the opposite of continue_final_message. Drop it."
        )
    return {
        "messages": chat.turns,
        "tools": [tool.shown for tool in chat.tools],
        "chat_template_kwargs": _variables(chat, body.chat_template_kwargs, served),
        "continue_final_message": body.continue_final_message,
    }


def _variables(chat: Chat, given: Json, served: Served) -> Json:
    """Those that were given, and the effort under the names that this template reads."""
    if chat.effort is None:
        return given
    spellings = {"reasoning_effort": chat.effort, "enable_thinking": chat.effort != "none"}
    read = {
        name: value
        for name, value in spellings.items()
        if served.tokenizer.template_reads(name, with_tools=bool(chat.tools))
    }
    if not read and (chat.effort != "none" or served.tokenizer.thought_markers):
        raise OptionError(
            f"{chat.effort_field} cannot be used: the model's chat template has no setting for "
            "its thinking. Drop it."
        )
    for name, value in read.items():
        if given.get(name, value) != value:
            raise OptionError(
                f"{chat.effort_field} disagrees with {name} in chat_template_kwargs. Drop one."
            )
    return given | read


def _constraint(
    chat: Chat, choice: Choice, form: ToolFormat, wanted: Format | None, served: Served
) -> Format | None:
    """A model that is free to do as it likes needs none, and is faster without."""
    is_narrowed = len(choice.tools) < len(chat.tools)
    is_strict = any(tool.strict for tool in choice.tools)
    if chat.parallel_tool_calls and not (choice.required or wanted or is_strict or is_narrowed):
        return None
    answer = None
    if wanted and not choice.required:  # a format is for the answer, and a call is none
        if wanted.name != "json_schema" or not form.opener:
            raise OptionError(
                f"{wanted.source} cannot be used with this model's tools. Drop one of the two, or "
                "set tool_choice to none."
            )
        answer = enforce(wanted.value, wanted.source)
    schemas = {
        tool.name: tool.enforced()
        if tool.strict or choice.required
        else enforce({"type": "object"})
        for tool in choice.tools
    }
    is_named = isinstance(chat.tool_choice, dict) and chat.tool_choice["type"] == "function"
    grammar = tool_grammar(
        form,
        served.tokenizer,
        {name: enforced.schema for name, enforced in schemas.items()},
        required=choice.required,
        parallel=chat.parallel_tool_calls and not is_named,
        answer=answer.schema if answer else None,
    )
    source = "tools" if answer is None or wanted is None else f"tools with {wanted.source}"
    every = [enforced.rules for enforced in (*schemas.values(), answer) if enforced]
    has_prose = not choice.required and answer is None
    return Format(source, "grammar", grammar, json_rules(every, form.opener if has_prose else None))
