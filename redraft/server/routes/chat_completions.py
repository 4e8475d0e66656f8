"""POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from functools import partial

from redraft.errors import OptionError
from redraft.runtime.outputs.results import Chunk
from redraft.runtime.outputs.stream import OutputStream
from redraft.server.model import ServedModel
from redraft.server.parsers.answer_parser import AnswerParser
from redraft.server.parsers.tool_formats import new_call_id
from redraft.server.protocol.bodies import ChatBody
from redraft.server.protocol.formats import requested_constraint
from redraft.server.protocol.replies import (
    ChatChoice,
    ChatChoiceFields,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    MessageDelta,
    MessageExtras,
    ReplyMessage,
    ReplyToolCall,
    ToolCallDelta,
)
from redraft.server.routes.chat_prompt import ChatInput, prepare_chat
from redraft.server.routes.choices import ChoicesWriter, ReplyOptions, logprobs_in, reply_options
from redraft.server.routes.generation import Generation, default_max_tokens, plan_generation
from redraft.server.routes.replying import ParsedRequest
from redraft.server.routes.validation import as_api_errors, parse_body


def parse_chat_request(data: bytes, model: ServedModel) -> ParsedRequest:
    with as_api_errors(ChatBody, prompt_field="messages"):
        body = parse_body(data, ChatBody, model.name)
        options = reply_options(body)
        max_tokens = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, max_tokens):
            raise OptionError(
                "max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens"
            )
        if body.top_logprobs and not body.logprobs:
            raise OptionError(
                "top_logprobs is read only when logprobs is true. Set that, or drop it.",
                param="top_logprobs",
            )
        chat = ChatInput(
            messages=[message.to_engine_message() for message in body.messages],
            template_fields=body,
            tools=[tool.function for tool in body.tools],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            effort=body.reasoning_effort,
            include_reasoning=body.include_reasoning,
            constraint=requested_constraint(body.response_format, body.structured_outputs),
            cache_salt=body.cache_salt,
        )
        prepared = prepare_chat(chat, model)
        generation = plan_generation(
            body,
            model,
            [prepared.prompt],
            constraint=prepared.constraint,
            answer_spec=prepared.answer_spec,
            max_tokens=max_tokens or default_max_tokens(body, model),
            n=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
    return ParsedRequest(generation, make_writer=partial(ChatWriter, generation, options))


class ChatWriter(ChoicesWriter):
    """Writes a chat's reply. The base class keeps count of the chunks and of the usage."""

    id_prefix = "chatcmpl"

    def __init__(
        self, generation: Generation, options: ReplyOptions, outputs: list[OutputStream]
    ) -> None:
        super().__init__(generation, options, outputs)
        self._parsers = [AnswerParser(generation.answer_spec) for _ in outputs]
        self._tool_call_counts = [0] * len(outputs)
        self._has_sent_roles = False

    def whole_reply(self) -> ChatCompletion:
        choices: list[ChatChoice] = []
        for index in range(len(self._outputs)):
            chunks = self._take_chunks(index)
            message = _as_message(self._parse(index, chunks))
            choices.append({**self._choice_fields(index, chunks), "message": message})
        return {
            "id": self._id,
            "object": "chat.completion",
            "created": self._created,
            "model": self._generation.model.name,
            **self._prompt_extras(0),
            "choices": choices,
            "usage": self._usage(),
        }

    def _choice_events(self) -> Iterator[ChatCompletionChunk]:
        if not self._has_sent_roles:
            self._has_sent_roles = True
            yield from self._role_events()
        for index in range(len(self._outputs)):
            chunks = self._take_chunks(index)
            if chunks:
                delta = self._parse(index, chunks)
                yield self._event([{**self._choice_fields(index, chunks), "delta": delta}])

    def _role_events(self) -> Iterator[ChatCompletionChunk]:
        """Open each choice, in order, with an event that holds only its role.

        The openai client files choices in the order that they first come in, and counts twice any
        log-probabilities in a choice's first event.
        """
        for index in range(len(self._outputs)):
            choice: ChatChunkChoice = {
                "index": index,
                "finish_reason": None,
                "logprobs": None,
                "delta": {"role": "assistant", "content": ""},
            }
            event = self._event([choice])
            if index == 0:
                event = {**event, **self._prompt_extras(0)}
            yield event

    def _usage_event(self) -> ChatCompletionChunk:
        return {**self._event([]), "usage": self._usage()}

    def _event(self, choices: list[ChatChunkChoice]) -> ChatCompletionChunk:
        event: ChatCompletionChunk = {
            "id": self._id,
            "object": "chat.completion.chunk",
            "created": self._created,
            "model": self._generation.model.name,
            "choices": choices,
        }
        if self._options.include_usage:
            event["usage"] = self._usage() if self._options.continuous_usage else None
        return event

    def _choice_fields(self, index: int, chunks: Sequence[Chunk]) -> ChatChoiceFields:
        """Return all of a choice but its text. Its parser must have read the chunks."""
        entries = logprobs_in(chunks)
        return {
            "index": index,
            "finish_reason": self._parsers[index].finish_reason,
            "logprobs": self._logprobs.for_chat(entries) if entries else None,
            **self._token_extras(chunks),
        }

    def _parse(self, index: int, chunks: Sequence[Chunk]) -> MessageDelta:
        """Return what a choice's next chunks add to its message."""
        content = ""
        reasoning = ""
        calls: list[ToolCallDelta] = []
        for kind, text in self._parsers[index].read(chunks):
            if kind == "content":
                content += text
            elif kind == "reasoning":
                reasoning += text
            elif kind == "call":
                calls.append(_new_call(self._tool_call_counts[index], name=text))
                self._tool_call_counts[index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:  # more arguments for a call that began in an earlier event
                call_index = self._tool_call_counts[index] - 1
                calls.append({"index": call_index, "function": {"arguments": text}})

        delta: MessageDelta = {"content": content}
        if reasoning:
            delta["reasoning"] = reasoning
            delta["reasoning_content"] = reasoning
        if calls:
            delta["tool_calls"] = calls
        return delta


def _new_call(index: int, name: str) -> ToolCallDelta:
    return {
        "index": index,
        "id": new_call_id(),
        "type": "function",
        "function": {"name": name, "arguments": ""},
    }


def _as_message(whole_answer: MessageDelta) -> ReplyMessage:
    content: str | None = whole_answer["content"]
    extras: MessageExtras = {}
    if "reasoning" in whole_answer:
        extras["reasoning"] = whole_answer["reasoning"]
        extras["reasoning_content"] = whole_answer["reasoning"]
    if "tool_calls" in whole_answer:
        extras["tool_calls"] = [_as_tool_call(call) for call in whole_answer["tool_calls"]]
        content = content or None  # as OpenAI has it for a message of calls alone
    return {"content": content, **extras, "role": "assistant"}


def _as_tool_call(whole_call: ToolCallDelta) -> ReplyToolCall:
    function = whole_call["function"]
    return {
        "id": whole_call["id"],
        "type": "function",
        "function": {"name": function["name"], "arguments": function["arguments"]},
    }
