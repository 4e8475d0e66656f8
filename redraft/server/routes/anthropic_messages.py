"""Reading Anthropic's POST /v1/messages as a chat, and counting such a chat's tokens."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.server.model import ServedModel
from redraft.server.protocol.anthropic_body import (
    Block,
    CustomTool,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from redraft.server.protocol.anthropic_reply import TokenCount
from redraft.server.protocol.formats import requested_constraint
from redraft.server.protocol.hosted_tools import HostedTool, forced_call_refusal, leave_out
from redraft.server.protocol.messages import engine_message
from redraft.server.protocol.objects import Json
from redraft.server.routes.anthropic_writer import MessageWriter
from redraft.server.routes.chat_prompt import USUAL_EFFORT, ChatInput, prepare_chat
from redraft.server.routes.generation import default_max_tokens, plan_generation
from redraft.server.routes.replying import ParsedRequest
from redraft.server.routes.validation import as_api_errors, parse_body

_BLOCKS_BY_ROLE = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_DEFAULT_EFFORT = "high"  # Anthropic's. Some clients always send it
# Claude Code sends a header as a system block. It varies, so it would spoil the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def parse_messages_request(data: bytes, model: ServedModel) -> ParsedRequest:
    with as_api_errors(MessagesBody, prompt_field="messages"):
        body = _with_sampling_names(parse_body(data, MessagesBody, model.name))
        prepared = prepare_chat(_as_chat(body, model.tokenizer), model)
        generation = plan_generation(
            body,
            model,
            [prepared.prompt],
            constraint=prepared.constraint,
            answer_spec=prepared.answer_spec,
            max_tokens=body.max_tokens or default_max_tokens(body, model),
        )
    leave_out(tool for tool in body.tools if isinstance(tool, HostedTool))
    return ParsedRequest(generation, make_writer=partial(MessageWriter, generation))


def count_tokens(data: bytes, model: ServedModel) -> TokenCount:
    with as_api_errors(MessagesBody, prompt_field="messages"):
        body = parse_body(data, MessagesBody, model.name)
        prepared = prepare_chat(_as_chat(body, model.tokenizer), model, must_fit=False)
    return {"input_tokens": prepared.prompt.length}


def _with_sampling_names(body: MessagesBody) -> MessagesBody:
    """Copy the settings that Anthropic names otherwise to their fields of SamplingParams."""
    budget = body.thinking.budget_tokens if body.thinking else None
    renamed = (
        ("stop_sequences", "stop", body.stop_sequences),
        ("thinking.budget_tokens", "thinking_token_budget", budget),
    )
    changes = {}
    for field, setting, value in renamed:
        if value is None:
            continue
        if setting in body.model_fields_set:
            raise OptionError(f"{setting} cannot be used with {field}. Drop it.", param=setting)
        changes[setting] = value
    return body.model_copy(update=changes)


def _as_chat(body: MessagesBody, tokenizer: Tokenizer) -> ChatInput:
    _check_blocks_suit_roles(body)
    messages = _messages_of(body)
    # A last message from the assistant is the start of the answer.
    last = messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        if any(last["content"]):
            body = body.model_copy(update={"continue_final_message": True})
        elif len(messages) > 1:
            messages.pop()
    functions = [tool for tool in body.tools if isinstance(tool, CustomTool)]
    effort, effort_field = _effort(body, tokenizer, with_tools=bool(functions))
    output_format = body.output_config.format if body.output_config else None
    return ChatInput(
        messages=messages,
        template_fields=body,
        tools=functions,
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not (body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        effort=effort,
        effort_field=effort_field,
        include_reasoning=body.thinking is None or body.thinking.display != "omitted",
        constraint=requested_constraint(output_format, body.structured_outputs),
        cache_salt=body.cache_salt,
    )


def _check_blocks_suit_roles(body: MessagesBody) -> None:
    for index, message in enumerate(body.messages):
        for block in message.content:
            if block.type not in _BLOCKS_BY_ROLE[message.role]:
                raise OptionError(
                    f"messages[{index}] has a {block.type} block, which the role {message.role} "
                    "cannot have. Move it.",
                    param="messages",
                )


def _messages_of(body: MessagesBody) -> list[Json]:
    """Messages of one role in a row are one turn, and each tool's result is a message."""
    messages = []
    instructions = [text for text in _texts(body.system) if not _is_billing_header(text)]
    if any(instructions):
        messages.append(engine_message("system", instructions))
    for role, turn in groupby(body.messages, key=lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        if role == "assistant":
            messages.append(_assistant_message(blocks))
            continue
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        messages += [_result_message(result) for result in results]
        texts = _texts(blocks)
        if texts or not results:
            messages.append(engine_message(role, texts))
    return messages


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text


def _assistant_message(blocks: Sequence[Block]) -> Json:
    thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
    calls = [
        {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.input}}
        for use in blocks
        if isinstance(use, ToolUseBlock)
    ]
    reasoning = "\n".join(filter(None, thoughts))
    return engine_message("assistant", _texts(blocks), reasoning=reasoning, tool_calls=calls)


def _result_message(result: ToolResultBlock) -> Json:
    text = "\n".join(_texts(result.content))
    if result.is_error or result.status == "failed":  # no chat template has a field for that
        text = f"Error: {text}"
    return engine_message("tool", text, tool_call_id=result.tool_use_id)


def _texts(blocks: Sequence[Block]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, TextBlock)]


def _tool_choice(body: MessagesBody) -> str | Json:
    """Return it as a chat spells it, or refuse it if it forces a hosted tool."""
    choice = body.tool_choice
    if choice is None:
        return "auto"
    if choice.type in ("auto", "none"):
        return choice.type
    forced = [tool for tool in body.tools if choice.type == "any" or tool.name == choice.name]
    if forced and all(isinstance(tool, HostedTool) for tool in forced):
        raise forced_call_refusal(forced[0].type)
    return "required" if choice.type == "any" else {"type": "function", "name": choice.name}


def _effort(
    body: MessagesBody, tokenizer: Tokenizer, *, with_tools: bool
) -> tuple[str | None, str]:
    """Return the chat's reasoning effort, and the field that asked for it.

    To enable thinking only allows it, so that is no mistake with a template that has no setting.
    """
    if body.thinking and body.thinking.type == "disabled":
        return "none", "thinking"
    names = ("reasoning_effort", "enable_thinking", "thinking")
    has_setting = any(tokenizer.template_reads(name, with_tools=with_tools) for name in names)
    effort = body.output_config.effort if body.output_config else None
    if effort and effort != _DEFAULT_EFFORT:
        return effort, "output_config.effort"
    if has_setting and (body.thinking or effort):
        return USUAL_EFFORT, "thinking" if body.thinking else "output_config.effort"
    return None, ""
