"""From the engine's chunks to the bodies of completions and chats, whole or streamed."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence

from redraft.runtime.outputs.results import Chunk
from redraft.runtime.outputs.stream import OutputStream
from redraft.server.errors import ApiError
from redraft.server.parsers.answers import Answer, new_call_id
from redraft.server.protocol.logprobs import Logprobs
from redraft.server.protocol.objects import Json
from redraft.server.routes.reading import Call, Shown
from redraft.server.served import Served


class Reply:
    def __init__(
        self, call: Call, shown: Shown, served: Served, outputs: list[OutputStream]
    ) -> None:
        self._outputs = outputs  # one for each of the call's requests
        self.call, self._shown = call, shown
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if shown.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if shown.is_chat else "text_completion",
            "created": int(time.time()),
            "model": served.name,
        }
        self._sent = [0] * len(call.requests)  # chunks
        self._written = self._accepted = 0  # their tokens, and the drafted ones among those
        self._offsets = [len(text) for text in shown.prompts for _ in range(shown.n)]  # characters
        self._opened = False
        self._logprobs = Logprobs(served.tokenizer, shown.spell_as_ids)
        self._answers = [Answer(call.expected) for _ in call.requests]
        self._tool_calls = [0] * len(call.requests)

    def whole(self) -> Json:
        choices = [self._choice(i, output.chunks()) for i, output in enumerate(self._outputs)]
        return {
            **self._head,
            **(self._of_prompt(0) if self._shown.is_chat else {}),
            "choices": choices,
            "usage": self._usage(),
        }

    def news(self) -> str:
        return "".join(map(event_text, self._events()))

    def ending(self) -> str:
        usage = {**self._head, "choices": [], "usage": self._usage()}
        return (event_text(usage) if self._shown.include_usage else "") + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event_text(error.body)

    def _events(self) -> Iterator[Json]:
        """An event for each choice that has grown since the last call."""
        if self._shown.is_chat and not self._opened:
            # The openai client files choices in the order that they first come in, and counts
            # twice any log-probabilities in a choice's first event.
            self._opened = True
            for index in range(self._shown.n):
                role = self._blank(index) | {"delta": {"role": "assistant", "content": ""}}
                yield self._event(role) | ({} if index else self._of_prompt(0))
        for index, output in enumerate(self._outputs):
            if chunks := output.chunks(start=self._sent[index]):
                yield self._event(self._choice(index, chunks))

    def _event(self, choice: Json) -> Json:
        event = {**self._head, "choices": [choice]}
        if self._shown.include_usage:
            event["usage"] = self._usage() if self._shown.continuous_usage else None
        return event

    def _blank(self, index: int) -> Json:
        return {"index": index, "finish_reason": None, "logprobs": None}

    def _choice(self, index: int, chunks: Sequence[Chunk]) -> Json:
        is_first, tokens = not self._sent[index], [t for chunk in chunks for t in chunk.token_ids]
        self._sent[index] += len(chunks)
        self._written += len(tokens)
        self._accepted += sum(chunk.drafted for chunk in chunks)
        choice = self._blank(index) | ({"token_ids": tokens} if self._shown.token_ids else {})
        if self._shown.is_chat:
            return choice | self._of_chat(index, chunks)
        choice |= self._of_prompt(index) if is_first else {}
        return choice | self._of_completion(index, chunks, echoes=is_first and self._shown.echo)

    def _of_completion(self, index: int, chunks: Sequence[Chunk], echoes: bool) -> Json:
        request, logprobs = self.call.requests[index], None
        echo = self._shown.prompts[index // self._shown.n] if echoes else ""
        if (count := request.params.logprobs) is not None:
            entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
            logprobs, self._offsets[index] = self._logprobs.of_text(entries, self._offsets[index])
            if echoes:
                before = self._logprobs.of_echo(request.prompt, self._outputs[index], echo, count)
                logprobs = {key: before[key] + column for key, column in logprobs.items()}
        text = echo + "".join(chunk.text for chunk in chunks)
        return {"text": text, "logprobs": logprobs, "finish_reason": chunks[-1].finish_reason}

    def _of_chat(self, index: int, chunks: Sequence[Chunk]) -> Json:
        entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
        said = self._delta(index, chunks)
        if not self.call.stream:
            said["role"] = "assistant"
            for call in said.get("tool_calls", ()):
                del call["index"]
            if not said["content"] and "tool_calls" in said:
                said["content"] = None
        return {
            "delta" if self.call.stream else "message": said,
            "logprobs": self._logprobs.of_chat(entries) if entries else None,
            "finish_reason": self._answers[index].finish_reason,
        }

    def _delta(self, index: int, chunks: Sequence[Chunk]) -> Json:
        said: Json = {"content": ""}
        calls: dict[int, Json] = {}
        for kind, text in self._answers[index].read(chunks):
            place = self._tool_calls[index]
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls[place] = {"id": new_call_id(), "type": "function", "function": function}
                self._tool_calls[index] += 1
            elif kind == "arguments":
                calls.setdefault(place - 1, {"function": {}})["function"]["arguments"] = text
            else:
                said[kind] = said.get(kind, "") + text
        if "reasoning" in said:  # clients look under either name
            said["reasoning_content"] = said["reasoning"]
        if calls:
            said["tool_calls"] = [{"index": place, **call} for place, call in calls.items()]
        return said

    def _of_prompt(self, index: int) -> Json:
        """vLLM puts these in a completion's choices, but beside a chat's."""
        request, found = self.call.requests[index], Json()
        if self._shown.token_ids:
            found["prompt_token_ids"] = list(request.prompt)
        if (count := self._shown.prompt_logprobs) is not None:
            found["prompt_logprobs"] = self._logprobs.of_prompt(self._outputs[index], count)
        return found

    def _usage(self) -> Json:
        """Of what has been put in this reply so far."""
        prompts = self.call.requests[:: self._shown.n]
        cached = sum(output.cached_tokens for output in self._outputs[:: self._shown.n])
        read, written = sum(request.prompt_length for request in prompts), self._written
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            # Rejected guesses are left out: OpenAI's field for them is part of completion_tokens.
            "completion_tokens_details": {"accepted_prediction_tokens": self._accepted},
        }


def event_text(content: Json) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
