"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from functools import partial

from redraft.errors import OptionError
from redraft.runtime.inputs.encoding import encode
from redraft.runtime.outputs.results import Chunk, TokenLogprobs
from redraft.runtime.outputs.stream import OutputStream
from redraft.server.model import ServedModel
from redraft.server.parsers.answer_parser import AnswerSpec
from redraft.server.protocol.bodies import MAX_CHOICES, CompletionBody
from redraft.server.protocol.formats import requested_constraint
from redraft.server.protocol.replies import (
    CompletionChoice,
    CompletionLogprobs,
    PromptExtras,
    TextCompletion,
)
from redraft.server.routes.choices import ChoicesWriter, ReplyOptions, logprobs_in, reply_options
from redraft.server.routes.generation import Generation, default_max_tokens, plan_generation
from redraft.server.routes.replying import ParsedRequest
from redraft.server.routes.validation import as_api_errors, parse_body

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default for this route


def parse_completion_request(data: bytes, model: ServedModel) -> ParsedRequest:
    tokenizer = model.tokenizer
    with as_api_errors(CompletionBody, prompt_field="prompt"):
        body = parse_body(data, CompletionBody, model.name)
        is_one_prompt = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        prompts = [body.prompt] if is_one_prompt else body.prompt
        if len(prompts) * body.n > MAX_CHOICES:
            raise OptionError(
                f"n times the number of prompts may be {MAX_CHOICES}. Ask for fewer.", param="n"
            )
        max_tokens = body.max_tokens
        if max_tokens is None:
            max_tokens = default_max_tokens(body, model, _DEFAULT_MAX_TOKENS)
        elif max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise OptionError(
                "max_tokens may be 0 only with echo or prompt_logprobs. Raise it.",
                param="max_tokens",
            )
        constraint = requested_constraint(body.response_format, body.structured_outputs)
        encoded_prompts = [
            encode({"prompt": prompt, "cache_salt": body.cache_salt}, model.manifest, tokenizer)
            for prompt in prompts
        ]
        prompt_texts = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in prompts
        ]
        options = reply_options(body)
        generation = plan_generation(
            body,
            model,
            encoded_prompts,
            constraint=constraint,
            answer_spec=AnswerSpec(),
            max_tokens=max_tokens,
            n=body.n,
            logprobs=body.logprobs,
            prompt_logprobs=_engine_prompt_logprobs(body),
        )
    make_writer = partial(
        CompletionWriter, generation, options, prompt_texts=prompt_texts, echo=body.echo
    )
    return ParsedRequest(generation, make_writer)


def _engine_prompt_logprobs(body: CompletionBody) -> int | None:
    """Return how many alternatives the engine must find for each of a prompt's tokens.

    None means that it need not score the prompt.
    """
    counts = []
    if body.prompt_logprobs is not None:
        counts.append(body.prompt_logprobs)
    if body.echo and body.logprobs is not None:
        counts.append(body.logprobs)
    if body.max_tokens == 0:  # the engine takes that only from a request that scores its prompt
        counts.append(0)
    return max(counts, default=None)


class CompletionWriter(ChoicesWriter):
    """Writes a completion's reply. The base class keeps count of the chunks and of the usage."""

    id_prefix = "cmpl"

    def __init__(
        self,
        generation: Generation,
        options: ReplyOptions,
        outputs: list[OutputStream],
        *,
        prompt_texts: list[str],
        echo: bool,
    ) -> None:
        super().__init__(generation, options, outputs)
        self._echo = echo
        # These two have an entry for each choice. An offset counts the prompt, echoed or not.
        self._prompt_texts = [text for text in prompt_texts for _ in range(generation.n)]
        self._next_offsets = [len(text) for text in self._prompt_texts]

    def whole_reply(self) -> TextCompletion:
        choices = list(self._grown_choices())
        return {**self._completion(choices), "usage": self._usage()}

    def _choice_events(self) -> Iterator[TextCompletion]:
        for choice in self._grown_choices():
            event = self._completion([choice])
            if self._options.include_usage:
                event["usage"] = self._usage() if self._options.continuous_usage else None
            yield event

    def _usage_event(self) -> TextCompletion:
        return {**self._completion([]), "usage": self._usage()}

    def _completion(self, choices: list[CompletionChoice]) -> TextCompletion:
        return {
            "id": self._id,
            "object": "text_completion",
            "created": self._created,
            "model": self._generation.model.name,
            "choices": choices,
        }

    def _grown_choices(self) -> Iterator[CompletionChoice]:
        """Yield the new part of each choice that has one. The first part tells of the prompt."""
        for index in range(len(self._outputs)):
            is_first_part = self._chunks_taken[index] == 0
            chunks = self._take_chunks(index)
            if not chunks:
                continue
            text = "".join(chunk.text for chunk in chunks)
            with_prompt = is_first_part and self._echo
            if with_prompt:
                text = self._prompt_texts[index] + text
            prompt_extras: PromptExtras = self._prompt_extras(index) if is_first_part else {}
            yield {
                "index": index,
                "finish_reason": chunks[-1].finish_reason,
                "logprobs": self._choice_logprobs(index, chunks, with_prompt=with_prompt),
                **self._token_extras(chunks),
                **prompt_extras,
                "text": text,
            }

    def _choice_logprobs(
        self, index: int, chunks: Sequence[Chunk], *, with_prompt: bool
    ) -> CompletionLogprobs | None:
        """Return those of a choice's next chunks, and move its offset past them."""
        top_count = self._generation.params.logprobs
        if top_count is None:
            return None
        tokens: list[int] = []
        entries: list[TokenLogprobs | None] = []
        offsets: list[int] = []
        if with_prompt:
            tokens += self._generation.prompts[index // self._generation.n].tokens
            entries += self._outputs[index].prompt_logprobs or []
            offsets += self._logprobs.prompt_offsets(tokens, self._prompt_texts[index])
        for entry in logprobs_in(chunks):
            tokens.append(entry.token_id)
            entries.append(entry)
            offsets.append(self._next_offsets[index])
            self._next_offsets[index] += self._logprobs.text_length(entry.token_id)
        return self._logprobs.for_completion(tokens, entries, offsets, top_count)
