"""Reading POST /v1/responses as a chat. Nothing is stored, so a request has the whole history."""

from collections.abc import Sequence
from functools import partial

from redraft.server.model import ServedModel
from redraft.server.protocol.formats import TextFormat, requested_constraint
from redraft.server.protocol.hosted_tools import HostedTool, leave_out
from redraft.server.protocol.messages import engine_message, texts_of
from redraft.server.protocol.objects import Json
from redraft.server.protocol.responses_body import (
    CallItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    ResultItem,
)
from redraft.server.protocol.responses_reply import ResponseSettings
from redraft.server.protocol.responses_tools import FlatTools, flat_name
from redraft.server.routes.chat_prompt import ChatInput, prepare_chat
from redraft.server.routes.generation import default_max_tokens, plan_generation
from redraft.server.routes.replying import ParsedRequest
from redraft.server.routes.response_writer import ResponseWriter
from redraft.server.routes.truncation import prepare_truncated
from redraft.server.routes.validation import as_api_errors, parse_body


def parse_responses_request(data: bytes, model: ServedModel) -> ParsedRequest:
    with as_api_errors(ResponsesBody, prompt_field="input"):
        body = parse_body(data, ResponsesBody, model.name)
        messages = _messages_of(body.input)
        if body.instructions:
            messages.insert(0, engine_message("system", body.instructions))
        effort = body.reasoning.effort if body.reasoning else None
        text_format = body.text.format if body.text else None
        tools = FlatTools(body.tools)
        chat = ChatInput(
            messages=messages,
            template_fields=body,
            tools=tools.functions,
            tool_choice=tools.choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            effort=effort,
            effort_field="reasoning.effort",
            constraint=requested_constraint(text_format, body.structured_outputs),
            cache_salt=body.cache_salt,
        )
        max_tokens = body.max_output_tokens or default_max_tokens(body, model)
        if body.truncation == "auto":
            prepared = prepare_truncated(chat, model, max_tokens)
        else:
            prepared = prepare_chat(chat, model)
        generation = plan_generation(
            body,
            model,
            [prepared.prompt],
            constraint=prepared.constraint,
            answer_spec=prepared.answer_spec,
            max_tokens=max_tokens,
        )
    leave_out(tools.hosted)
    settings = ResponseSettings(
        max_output_tokens=generation.params.max_tokens,
        temperature=generation.params.temperature,
        top_p=generation.params.top_p,
        instructions=body.instructions,
        reasoning={"effort": effort},
        text={"format": _describe_format(text_format)},
        tools=[tool.model_dump() for tool in body.tools if not isinstance(tool, HostedTool)],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        store=False,
        truncation=body.truncation,
    )
    make_writer = partial(ResponseWriter, generation, settings, tools.namespaced)
    return ParsedRequest(generation, make_writer)


def _describe_format(text_format: TextFormat | None) -> Json:
    """Return the format as a response repeats it. Only a schema has more than its type."""
    if text_format is None:
        return {"type": "text"}
    if text_format.type == "json_schema":
        return text_format.model_dump(by_alias=True, exclude_none=True)
    return {"type": text_format.type}


def _messages_of(items: Sequence[InputItem]) -> list[Json]:
    """The reasoning, the text and the calls of one answer are separate items, but one message."""
    messages: list[Json] = []
    for item in items:
        follows_assistant = bool(messages) and messages[-1]["role"] == "assistant"
        match item:
            case ReasoningItem():
                reasoning = "\n".join(texts_of(item.content))
                if reasoning:
                    messages.append(engine_message("assistant", "", reasoning=reasoning))
            case MessageItem():
                text = "\n".join(texts_of(item.content))
                if item.role == "assistant" and follows_assistant and _is_unfinished(messages[-1]):
                    texts = (messages[-1]["content"], text)
                    messages[-1]["content"] = "\n".join(filter(None, texts))
                else:
                    messages.append(engine_message(item.role, text))
            case CallItem():
                if not follows_assistant:
                    messages.append(engine_message("assistant", ""))
                call = item.model_copy(update={"name": flat_name(item.namespace, item.name)})
                messages[-1].setdefault("tool_calls", []).append(call.to_engine_call(item.call_id))
            case ResultItem():
                output = texts_of(item.output)
                name = flat_name(item.namespace, item.name) if item.name else None
                messages.append(
                    engine_message("tool", output, name=name, tool_call_id=item.call_id)
                )
    return messages


def _is_unfinished(answer: Json) -> bool:
    """Whether a text that follows is part of it. No message may part a call from its result."""
    return not answer["content"] or "tool_calls" in answer
