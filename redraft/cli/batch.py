"""Answering a file of prompts: a line of JSON for each, in the file's order."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import OptionError, PromptError
from redraft.format.prompt_files import COLUMNS, messages_of, system_of
from redraft.format.records import Record, read_records
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.engine import explained
from redraft.runtime.inputs.encoding import Prompt
from redraft.runtime.inputs.prompt_fields import OPTION_KEYS
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.params import SamplingParams

_MOST_UNWRITTEN = 4096  # answers that wait for an earlier one. The file is read no further ahead
_SETTINGS = {field.name for field in fields(SamplingParams)}
_TEXT_SETTINGS = ("stop", "regex", "grammar")
# The other fields of an API's request that would change the answer.
_NOT_READ = {
    **dict.fromkeys(("response_format", "structured_outputs"), "Use json_schema, regex or choice."),
    **dict.fromkeys(
        ("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "Use max_tokens."
    ),
    **dict.fromkeys(("reasoning_effort", "enable_thinking"), "Use chat_template_kwargs."),
    **dict.fromkeys(("tool_choice", "functions", "function_call", "n"), "Use `redraft serve`."),
    **dict.fromkeys(("chat_template", "documents", "top_logprobs"), "Drop it."),
    "instructions": "Use system.",
}
_NEUTRAL = {"tool_choice": "auto", "n": 1, "response_format": {"type": "text"}}


class _Entry(NamedTuple):
    place: str
    outcome: OutputStream | PromptError


def answer_file(folder: Path, path: Path, params: SamplingParams, *, raw: bool) -> None:
    # A progress bar takes over sys.stdout, and on the same terminal would spoil the answers.
    out, reporter, total = sys.stdout, Reporter(), _count(path)
    written = failed = 0
    with closing(EngineCore.open(folder)) as core:
        # A setting that no prompt could be answered with is refused once, not for each line.
        make_request([0], params, core.manifest, core.tokenizer, folder)
        if not raw and core.tokenizer and not core.tokenizer.has_chat_template:
            reporter.say("This model has no chat template, so it will continue the prompts.")
            raw = True
        with Reporter(quiet=out.isatty()).task("Answering", total) as advance:
            for entry in _in_order(core, _entries(core, path, params, raw)):
                line = {"index": written, **_result(entry)}
                print(json.dumps(line), file=out, flush=True)
                written, failed = written + 1, failed + ("error" in line)
                advance(1)
    if not written:
        raise PromptError(f"{path} holds no prompt. Put one on each line.")
    if failed:
        raise PromptError(
            f'{failed:,} of {written:,} prompts failed. The "error" in each one\'s line says why.'
        )


def _records(path: Path) -> Iterator[Record]:
    return read_records(path, COLUMNS, lambda share: None)


def _count(path: Path) -> int | None:
    """A file that cannot be read to its end is refused before any work. A pipe is read once."""
    return None if path.exists() and not path.is_file() else sum(1 for _ in _records(path))


def _entries(core: EngineCore, path: Path, params: SamplingParams, raw: bool) -> Iterator[_Entry]:
    """Each prompt is added to the core as its entry is taken."""
    for record, place in _records(path):
        try:
            prompt = _prompt(record, place, raw)
        except PromptError as mistake:
            yield _Entry(place, mistake)
            continue
        try:
            settings = _settings(record, params)
            request = make_request(prompt, settings, core.manifest, core.tokenizer)
        except (OptionError, PromptError) as mistake:
            yield _Entry(place, PromptError(f"{place}: {mistake}"))
            continue
        yield _Entry(place, core.add(request))


def _settings(record: dict[str, Any], flags: SamplingParams) -> SamplingParams:
    """A record's own settings take the place of the flags'."""
    present = {key: value for key, value in record.items() if value not in (None, "")}
    for key, remedy in _NOT_READ.items():
        if key in present and present[key] != _NEUTRAL.get(key, []):
            raise OptionError(f"it has {key}, which `redraft run` does not read. {remedy}")
    if isinstance(present.get("reasoning"), dict):  # as text, it is a data set's worked answer
        raise OptionError("it has reasoning, which `redraft run` does not read. Drop it.")
    settings = {key: _parsed(key, value) for key, value in present.items() if key in _SETTINGS}
    if isinstance(biases := settings.get("logit_bias"), dict):  # whose keys are strings in JSON
        settings["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in biases.items()}
    return replace(flags, **settings) if settings else flags


def _parsed(key: str, value: Any) -> Any:
    """A table's cells are all text, so a number or a schema in one is read as JSON."""
    if isinstance(value, str) and key not in _TEXT_SETTINGS:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _prompt(record: Any, place: str, raw: bool) -> Prompt:
    given = record if isinstance(record, dict) else {}
    options = {key: given[key] for key in OPTION_KEYS if given.get(key)}
    try:
        system = [{"role": "system", "content": text} for text in filter(None, [system_of(given)])]
    except ValueError as cause:
        raise PromptError(f"{place}: {cause}.") from None
    if isinstance(given.get("prompt"), list):
        if system:
            raise PromptError(f"{place}: a system message needs a chat, not token ids. Drop it.")
        return {"prompt": given["prompt"], **options}
    turns = given["messages"] if isinstance(given.get("messages"), list) else []
    has_calls = any(isinstance(turn, dict) and turn.get("tool_calls") for turn in turns)
    if turns and not raw and (has_calls or options.keys() & {"tools", "continue_final_message"}):
        return {"messages": system + turns, **options}  # whose last turn need not be a user's
    messages = messages_of(record, place)
    if not raw:
        # With their other fields, such as an earlier answer's reasoning.
        originals = system + turns if turns else messages
        whole = [turn | message for turn, message in zip(originals, messages, strict=False)]
        return {"messages": whole, **options}
    if len(messages) > 1:
        raise PromptError(f"{place}: it is a chat, which needs a chat template. Give one text.")
    return {"prompt": messages[0]["content"], **options}


def _in_order(core: EngineCore, entries: Iterator[_Entry]) -> Iterator[_Entry]:
    """Yield each as it and all before it have ended, and keep the batch full meanwhile."""
    unwritten: deque[_Entry] = deque()
    running: list[OutputStream] = []
    while True:
        running = [stream for stream in running if not stream.done]
        has_room = len(running) <= core.manifest.max_batch_size and len(unwritten) < _MOST_UNWRITTEN
        if has_room and (entry := next(entries, None)):
            unwritten.append(entry)
            if isinstance(entry.outcome, OutputStream):
                running.append(entry.outcome)
        elif running:
            core.step()
        elif not unwritten:
            return
        while unwritten and getattr(unwritten[0].outcome, "done", True):
            yield unwritten.popleft()


def _result(entry: _Entry) -> dict[str, Any]:
    if not isinstance(entry.outcome, OutputStream):
        return {"error": str(entry.outcome)}
    if entry.outcome.error:
        return {"error": f"{entry.place}: {explained(entry.outcome.error)}"}
    return asdict(entry.outcome.completion())
