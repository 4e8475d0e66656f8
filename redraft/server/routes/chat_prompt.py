"""From a chat, its tools and its format to a prompt, a constraint and a way to parse the answer."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from redraft.checkpoints.tokenization.call_formats import ToolFormat, as_json
from redraft.checkpoints.tokenization.history import add_to_system_prompt
from redraft.checkpoints.tokenization.thought_formats import HARMONY
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.runtime.constraints.schemas import Enforced, enforce
from redraft.runtime.inputs.encoding import Encoded, encode
from redraft.runtime.inputs.messages import read_message
from redraft.server.model import ServedModel
from redraft.server.parsers.answer_parser import AnswerSpec
from redraft.server.parsers.tool_formats import detect_tool_format
from redraft.server.parsers.tool_grammar import tool_grammar
from redraft.server.protocol.bodies import TemplateFields
from redraft.server.protocol.formats import ConstraintSpec
from redraft.server.protocol.objects import Json
from redraft.server.protocol.tools import Function, ToolSelection, select_tools

USUAL_EFFORT = "usual"  # an effort that asks for a thought, and names no level
_SCHEMA_NOTE = "When you need no more tools, give your final answer as JSON that fits this schema:"
# Only a tag's first character is consumed, since one may lie within another, as in ["<think>"].
_TAG_START = re.compile(r"(?=(<[^\s<>]+>|\[[^\s\[\]]+\])).")


class ChatInput(NamedTuple):
    """What /v1/chat/completions, /v1/responses and /tokenize each spell in their own way."""

    messages: list[Json]
    template_fields: TemplateFields
    tools: Sequence[Function] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    effort: str | None = None  # of the model's reasoning
    effort_field: str = "reasoning_effort"  # where the client set it, for a refusal to name
    include_reasoning: bool = True
    constraint: ConstraintSpec | None = None  # the format that the client asked for
    cache_salt: str | None = None


class PreparedChat(NamedTuple):
    prompt: Encoded
    constraint: ConstraintSpec | None  # the client's, or a grammar of tool calls that includes it
    answer_spec: AnswerSpec


def prepare_chat(chat: ChatInput, model: ServedModel, *, must_fit: bool = True) -> PreparedChat:
    """`must_fit` is False for a chat whose tokens are only counted."""
    selection = select_tools(chat.tool_choice, chat.tools)
    if selection.required and chat.template_fields.continue_final_message:
        raise OptionError(
            "tool_choice cannot force a call with continue_final_message. Drop one.",
            param="tool_choice",
        )
    tool_format = None
    if selection.tools:
        tool_format = detect_tool_format(model.tokenizer)
        if chat.constraint and not selection.required:
            messages = _with_answer_schema(chat.messages, chat.constraint, model.tokenizer)
            chat = chat._replace(messages=messages)
    else:
        chat = chat._replace(tools=())  # a model that has not seen the tools does not call them

    fields = engine_prompt(chat, model.tokenizer)
    prompt = encode(fields, model.manifest, model.tokenizer, must_fit=must_fit)
    constraint = chat.constraint
    if prompt.thinking.has_headers and not prompt.is_reply:
        tool_format = None  # the message that the model continues has its header, and is no call
        selection = ToolSelection([], required=False)
    if tool_format:
        thinking = prompt.thinking._replace(
            call_opener=tool_format.opener,
            after_call_opener=tool_format.after_opener,
            answer_header="",  # a call has another header, so the tools' grammar writes them
        )
        prompt = prompt._replace(thinking=thinking)
        if _needs_tool_grammar(chat, selection):
            constraint = _tool_constraint(chat, selection, tool_format, model.tokenizer)

    answer_spec = AnswerSpec(
        thinking=prompt.thinking,
        include_reasoning=chat.include_reasoning,
        tool_format=tool_format,
        tools={tool.name: tool.parameters or {} for tool in selection.tools},
        is_free_text=chat.constraint is None,
    )
    return PreparedChat(prompt, constraint, answer_spec)


def engine_prompt(chat: ChatInput, tokenizer: Tokenizer) -> Json:
    """Return the chat as the dict that `Engine.generate` takes for a prompt."""
    template_fields = chat.template_fields
    if template_fields.add_generation_prompt == template_fields.continue_final_message:
        raise OptionError(
            "add_generation_prompt must be the opposite of continue_final_message. Drop it.",
            param="add_generation_prompt",
        )
    return {
        "messages": chat.messages,
        "tools": [tool.to_engine_tool() for tool in chat.tools],
        "chat_template_kwargs": _template_variables(chat, tokenizer),
        "continue_final_message": template_fields.continue_final_message,
        "cache_salt": chat.cache_salt,
    }


def _template_variables(chat: ChatInput, tokenizer: Tokenizer) -> Json:
    """Return chat_template_kwargs, with the documents, and the effort as the template names it."""
    variables = chat.template_fields.chat_template_kwargs
    documents = chat.template_fields.documents
    if documents:
        if "documents" in variables:
            raise OptionError(
                "documents is also in chat_template_kwargs. Drop one.", param="documents"
            )
        variables = variables | {"documents": documents}
    if chat.effort is None:
        return variables
    wants_thinking = chat.effort != "none"
    if not wants_thinking and tokenizer.thought_format == HARMONY:
        raise OptionError(
            f"{chat.effort_field} cannot turn the thought off: this model always thinks. Ask "
            "for a low effort.",
            param=chat.effort_field,
        )
    effort_variables = _effort_variables(chat, tokenizer)
    # A model that never thinks needs no setting to honour an effort of "none".
    if not effort_variables and (wants_thinking or tokenizer.thought_format):
        raise OptionError(
            f"{chat.effort_field} cannot be used: the model's chat template has no setting for "
            "its thinking. Drop it.",
            param=chat.effort_field,
        )
    for name, value in effort_variables.items():
        if name in variables and variables[name] != value:
            raise OptionError(
                f"{chat.effort_field} disagrees with {name} in chat_template_kwargs. Drop one.",
                param=chat.effort_field,
            )
    return variables | effort_variables


def _effort_variables(chat: ChatInput, tokenizer: Tokenizer) -> Json:
    """Return the template's own variables for the chat's effort. It may have none."""
    reads = partial(tokenizer.template_reads, with_tools=bool(chat.tools))
    wants_thinking = chat.effort != "none"
    variables: Json = {}
    if reads("enable_thinking"):
        variables["enable_thinking"] = wants_thinking
    if reads("reasoning_effort"):
        if chat.effort != USUAL_EFFORT:
            variables["reasoning_effort"] = chat.effort
        elif not variables:  # with no switch, its default level may be no thought at all
            variables["reasoning_effort"] = "high"
    # Granite's and DeepSeek's switch has a name that other templates use for their own ends.
    if not variables and reads("thinking"):
        variables["thinking"] = wants_thinking
    return variables


def _with_answer_schema(
    messages: list[Json], constraint: ConstraintSpec, tokenizer: Tokenizer
) -> list[Json]:
    """Return the messages with the answer's schema added to the system prompt.

    A model that has not seen the schema wants to answer in prose. The mask forbids that, and the
    likeliest thing left is another call, so an agent would call the same tool for ever.
    """
    if constraint.sampling_field != "json_schema":
        return messages

    def as_text(start: re.Match[str]) -> str:
        """In a system prompt a tag would become its token, so its first character is escaped."""
        character, tag = start.group(0, 1)
        return f"\\u{ord(character):04x}" if tag in tokenizer.added_ids else character

    schema = _TAG_START.sub(as_text, as_json(constraint.value))
    history = [read_message(message) for message in messages]
    return [dict(each) for each in add_to_system_prompt(history, f"{_SCHEMA_NOTE}\n{schema}")]


def _needs_tool_grammar(chat: ChatInput, selection: ToolSelection) -> bool:
    """A model that is free to do as it likes needs no grammar, and is faster without one."""
    return (
        selection.required
        or not chat.parallel_tool_calls
        or chat.constraint is not None
        or len(selection.tools) < len(chat.tools)
        or any(tool.strict for tool in selection.tools)
    )


def _tool_constraint(
    chat: ChatInput, selection: ToolSelection, tool_format: ToolFormat, tokenizer: Tokenizer
) -> ConstraintSpec:
    """Return a grammar for calls of the selected tools or, unless one is required, an answer."""
    request_field = "tools"
    answer = None
    if chat.constraint and not selection.required:  # a format is for an answer, not for a call
        answer = _answer_schema(chat.constraint)
        request_field = f"tools with {chat.constraint.request_field}"

    arguments: dict[str, Enforced] = {}
    for tool in selection.tools:
        if tool.strict or selection.required:
            arguments[tool.name] = tool.arguments_schema()
        else:
            arguments[tool.name] = enforce({"type": "object"})

    names_one_tool = isinstance(chat.tool_choice, dict) and chat.tool_choice["type"] == "function"
    grammar = tool_grammar(
        tool_format,
        tokenizer,
        arguments,
        required=selection.required,
        parallel=chat.parallel_tool_calls and not names_one_tool,
        answer=answer,
    )
    return ConstraintSpec(request_field, "grammar", grammar.lark, grammar.json_rules)


def _answer_schema(constraint: ConstraintSpec) -> Enforced:
    """Only JSON can share a grammar with calls."""
    if constraint.sampling_field != "json_schema":
        raise OptionError(
            f"{constraint.request_field} cannot be used with this model's tools. Drop one of the "
            "two, or set tool_choice to none.",
            param=constraint.request_field,
        )
    return enforce(constraint.value, constraint.request_field)
