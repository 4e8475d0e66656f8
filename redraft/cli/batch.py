"""Answering a file of prompts: a line of JSON for each, in the file's order."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import InputError, OptionError, PromptError
from redraft.format.prompt_files import COLUMNS, messages_of, system_of
from redraft.format.records import PromptRecord, read_records
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.engine import explained
from redraft.runtime.inputs.prompt_fields import OPTION_KEYS
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.params import SamplingParams

# Answers wait for earlier ones to be printed. With this many waiting, the file is read no further.
_MOST_UNWRITTEN = 4096
_SETTINGS = {field.name for field in fields(SamplingParams)}
_TEXT_SETTINGS = ("stop", "regex", "grammar")
# These fields of an API's request would change the answer, so each is refused with a remedy.
_UNSUPPORTED_FIELDS = {
    "response_format": "Use json_schema, regex or choice.",
    "structured_outputs": "Use json_schema, regex or choice.",
    "max_completion_tokens": "Use max_tokens.",
    "max_output_tokens": "Use max_tokens.",
    "max_new_tokens": "Use max_tokens.",
    "reasoning_effort": "Use chat_template_kwargs.",
    "enable_thinking": "Use chat_template_kwargs.",
    "tool_choice": "Use `redraft serve`.",
    "functions": "Use `redraft serve`.",
    "function_call": "Use `redraft serve`.",
    "n": "Use `redraft serve`.",
    "chat_template": "Drop it.",
    "documents": "Use chat_template_kwargs.",
    "top_logprobs": "Drop it.",
    "instructions": "Use system.",
}
# With these values they change nothing, and so they pass. For the others, an empty list does.
_NEUTRAL_VALUES = {"tool_choice": "auto", "n": 1, "response_format": {"type": "text"}}


class _SubmittedPrompt(NamedTuple):
    place: str  # as in "prompts.csv, line 3"
    outcome: OutputStream | PromptError  # its answer so far, or why it was refused

    @property
    def is_done(self) -> bool:
        return isinstance(self.outcome, PromptError) or self.outcome.done


def answer_file(
    folder: Path,
    path: Path,
    total: int | None,
    params: SamplingParams,
    *,
    raw: bool,
    system: str | None,
) -> None:
    """Print a line of JSON for each prompt. If any of them failed, raise an error at the end.

    `total` is what `count_records` gave. `system` is the system message of the prompts that have
    none of their own.
    """
    stdout = sys.stdout  # A progress bar will take over sys.stdout.
    written = 0
    failed = 0
    with closing(EngineCore.open(folder)) as core:
        # A setting that no prompt could be answered with is refused once, not for each line.
        make_request([0], params, core.manifest, core.tokenizer, folder)
        if not raw and core.tokenizer and not core.tokenizer.has_chat_template:
            Reporter().say("This model has no chat template, so it will continue the prompts.")
            raw = True
        # On the same terminal as the answers, a progress bar would spoil them.
        with Reporter(quiet=stdout.isatty()).task("Answering", total) as advance:
            for prompt in _run_in_order(core, _submit_prompts(core, path, params, raw, system)):
                line = {"index": written, **_result_fields(prompt)}
                print(json.dumps(line), file=stdout, flush=True)
                written += 1
                if "error" in line:
                    failed += 1
                advance(1)
    if not written:
        raise PromptError(f"{path} holds no prompt. Put one on each line.")
    if failed:
        raise PromptError(
            f'{failed:,} of {written:,} prompts failed. The "error" in each one\'s line says why.'
        )


def _records(path: Path) -> Iterator[PromptRecord]:
    return read_records(path, COLUMNS, lambda share: None)


def count_records(path: Path) -> int | None:
    """Read the file through, so that a broken one is refused before any work.

    A pipe can be read only once, so its count is None.
    """
    if path.exists() and not path.is_file():
        return None
    return sum(1 for _ in _records(path))


def _submit_prompts(
    core: EngineCore, path: Path, params: SamplingParams, raw: bool, system: str | None
) -> Iterator[_SubmittedPrompt]:
    """Add the file's next prompt to the core each time that an item is taken."""
    for record, place in _records(path):
        try:
            prompt = _prompt_of(record, place, raw)
            if system is not None:
                prompt = _with_system(prompt, system, place)
        except PromptError as error:
            yield _SubmittedPrompt(place, error)
            continue
        try:
            settings = _params_of(record, params)
            request = make_request(prompt, settings, core.manifest, core.tokenizer)
        except InputError as error:
            yield _SubmittedPrompt(place, PromptError(f"{place}: {error}"))
            continue
        yield _SubmittedPrompt(place, core.add(request))


def _params_of(record: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    """The record's own sampling settings, over the `defaults` from the command line."""
    present = {key: value for key, value in record.items() if value not in (None, "")}
    for key, remedy in _UNSUPPORTED_FIELDS.items():
        if key in present and present[key] != _NEUTRAL_VALUES.get(key, []):
            raise OptionError(f"it has {key}, which `redraft run` does not read. {remedy}")
    # As an object, "reasoning" is an API's setting. As text, it is a data set's worked answer.
    if isinstance(present.get("reasoning"), dict):
        raise OptionError("it has reasoning, which `redraft run` does not read. Drop it.")

    settings = {key: _parse_cell(key, value) for key, value in present.items() if key in _SETTINGS}
    biases = settings.get("logit_bias")
    if isinstance(biases, dict):  # In JSON, its token ids are strings.
        settings["logit_bias"] = {
            int(token) if token.isdecimal() else token: bias for token, bias in biases.items()
        }
    return replace(defaults, **settings) if settings else defaults


def _parse_cell(key: str, value: Any) -> Any:
    """A table's cells are all text, so a number or a schema in one is read as JSON."""
    if isinstance(value, str) and key not in _TEXT_SETTINGS:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _prompt_of(record: Any, place: str, raw: bool) -> dict[str, Any]:
    """A record as token ids, a chat or, with `raw`, a text. Options such as tools go with it."""
    record_fields = record if isinstance(record, dict) else {}
    options = {key: record_fields[key] for key in OPTION_KEYS if record_fields.get(key)}
    system_turns = _system_turns(record_fields, place)

    if isinstance(record_fields.get("prompt"), list):
        if system_turns:
            raise PromptError(f"{place}: a system message needs a chat, not token ids. Drop it.")
        return {"prompt": record_fields["prompt"], **options}

    if raw:
        messages = messages_of(record, place)
        if len(messages) > 1:
            raise PromptError(f"{place}: it is a chat, which needs a chat template. Give one text.")
        return {"prompt": messages[0]["content"], **options}

    turns = record_fields.get("messages")
    if not isinstance(turns, list) or not turns:  # It is a text, or a chat in a data set's shape.
        return {"messages": messages_of(record, place), **options}

    has_tool_calls = any(isinstance(turn, dict) and turn.get("tool_calls") for turn in turns)
    if has_tool_calls or "tools" in options or "continue_final_message" in options:
        # Such a chat need not end with a user's turn, so it is passed on as it is.
        return {"messages": system_turns + turns, **options}

    # messages_of ends the chat at the user's last turn, and keeps only each role and content.
    # The turns' other fields, such as an earlier answer's reasoning, are put back.
    pairs = zip(system_turns + turns, messages_of(record, place), strict=False)
    return {"messages": [turn | message for turn, message in pairs], **options}


def _with_system(prompt: dict[str, Any], system: str, place: str) -> dict[str, Any]:
    """The prompt with --system as its first message, unless it begins with a system message."""
    match prompt:
        case {"messages": [{"role": "system" | "developer"}, *_]}:
            return prompt
        case {"messages": messages}:
            return prompt | {"messages": [{"role": "system", "content": system}, *messages]}
    raise PromptError(f"{place}: --system needs a chat, not token ids. Drop it.")


def _system_turns(record: dict[str, Any], place: str) -> list[dict[str, str]]:
    """A list of one system message if the record has a field for it, or else an empty list."""
    try:
        text = system_of(record)
    except ValueError as cause:
        raise PromptError(f"{place}: {cause}.") from None
    return [{"role": "system", "content": text}] if text else []


def _run_in_order(
    core: EngineCore, prompts: Iterator[_SubmittedPrompt]
) -> Iterator[_SubmittedPrompt]:
    """Step the core with a full batch, and yield each prompt once it and all before it are done."""
    unwritten: deque[_SubmittedPrompt] = deque()
    running: list[OutputStream] = []
    while True:
        running = [stream for stream in running if not stream.done]
        has_room = len(running) <= core.manifest.max_batch_size and len(unwritten) < _MOST_UNWRITTEN
        prompt = next(prompts, None) if has_room else None
        if prompt is not None:
            unwritten.append(prompt)
            if isinstance(prompt.outcome, OutputStream):
                running.append(prompt.outcome)
        elif running:
            core.step()
        elif not unwritten:
            return
        while unwritten and unwritten[0].is_done:
            yield unwritten.popleft()


def _result_fields(prompt: _SubmittedPrompt) -> dict[str, Any]:
    """The fields of a finished prompt's line: its completion, or its error."""
    if isinstance(prompt.outcome, PromptError):
        return {"error": str(prompt.outcome)}
    if prompt.outcome.error:
        return {"error": f"{prompt.place}: {explained(prompt.outcome.error)}"}
    return asdict(prompt.outcome.completion())
