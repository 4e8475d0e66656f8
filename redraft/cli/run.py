"""`redraft run`: answering one prompt, a file of prompts, or a chat."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import redraft
from redraft.cli.common import (
    AsJson,
    entries,
    flags_of,
    print_json,
    starting_up,
    text_file,
)
from redraft.cli.engines import ModelOrEngine, choose_engine, engine_folder
from redraft.errors import OptionError, PromptError
from redraft.format.manifest import CHAT_TEMPLATE, Manifest
from redraft.format.paths import user_path
from redraft.format.recipe import Recipe
from redraft.jsonfile import read_object
from redraft.progress import Reporter
from redraft.runtime.params import SamplingParams
from redraft.runtime.sampling_defaults import sampling_defaults

_LONGEST_PIPED_PROMPT = 16_000_000  # bytes


@flags_of(SamplingParams, without=["logits_processors"])
@flags_of(Recipe)
def run(
    model: ModelOrEngine,
    text: Annotated[
        str | None,
        Argument(metavar="PROMPT", help="Without it: standard input, or on a terminal a chat."),
    ] = None,
    prompt: Annotated[str | None, Option(help="Another way to give PROMPT.")] = None,
    system: Annotated[str | None, Option(help="A system message to begin each chat.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Answer a file of prompts, and print JSONL.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    no_speculation: Annotated[bool, Option("--no-speculation", help="Decode plainly.")] = False,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour the tokens that were drafted.")
    ] = False,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Write JSON that fits this schema.")
    ] = None,
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Write a text of this Lark or GBNF grammar.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Generate text with an engine or a model.

    With a model, it takes the flags of `build` too.
    """
    chosen = choose_engine(model, options)
    if text is not None:
        if prompt is not None:
            raise OptionError("The prompt is given both as a word and as --prompt. Drop one.")
        prompt = text
    if system is not None and raw:
        raise OptionError("--system needs a chat, and --raw has none. Drop one of the two.")
    if no_speculation and options["tree_size"] not in (None, 1):
        raise OptionError("--no-speculation means --tree-size 1. Drop one of the two.")
    if prompts and prompt is not None:
        raise OptionError("--prompts cannot be used with another prompt. Drop one of the two.")
    if (as_json or prompts) and show_drafts:
        other_flag = "--prompts" if prompts else "--json"
        raise OptionError(
            f"--show-drafts colours text, and {other_flag} prints none. Drop one of the two."
        )
    if no_speculation:
        options["tree_size"] = 1
    params = _sampling_params(options, json_schema, grammar)

    if prompts:
        from redraft.cli.batch import answer_file, count_records

        prompt_file = user_path(prompts)
        total = count_records(prompt_file)
        with engine_folder(chosen) as folder:
            _check_takes_system(Manifest.read(folder), system)
            _mention_unused_defaults(Manifest.read(folder), params)
            answer_file(folder, prompt_file, total, params, raw=raw, system=system)
        return

    if prompt is None and not sys.stdin.isatty():
        prompt = _read_piped_prompt(raw)
    if prompt is None and as_json:
        raise OptionError("--json needs one prompt. Give it after MODEL, or pipe it in.")
    if prompt is not None:
        content = prompt if raw else prompt.strip()  # Raw text may be only white space.
        if not content:
            raise PromptError("The prompt is empty. Give some text, or pipe some in.")

    with ExitStack() as stack:
        folder = stack.enter_context(engine_folder(chosen))
        _check_takes_system(Manifest.read(folder), system)
        with starting_up():
            from redraft.cli.chat import TerminalChat

            engine = stack.enter_context(redraft.Engine(folder))
        chat = TerminalChat(
            engine, folder, params, Reporter(), system=system, raw=raw, show_drafts=show_drafts
        )
        _mention_unused_defaults(Manifest.read(folder), params)
        if prompt is None:
            chat.run_interactively()
        elif as_json:
            (completion,) = engine.generate([chat.prompt_for(prompt)], params)
            print_json(asdict(completion))
        else:
            chat.answer(prompt)


def _sampling_params(
    flags: dict[str, Any], schema_file: Path | None, grammar_file: Path | None
) -> SamplingParams:
    """Make the settings from the flags. Those that hold a list or name a file are parsed first."""
    parsed: dict[str, Any] = {
        "stop_token_ids": _parse_token_ids("--stop-token-ids", flags["stop_token_ids"]),
        "logit_bias": _parse_biases(flags["logit_bias"]),
        "banned_token_ids": _parse_token_ids("--banned-token-ids", flags["banned_token_ids"]),
        "json_schema": _read_schema(schema_file) if schema_file else None,
        "grammar": text_file("--grammar", grammar_file) if grammar_file else None,
    }
    return SamplingParams(**(flags | parsed))


def _check_takes_system(manifest: Manifest, system: str | None) -> None:
    if system is not None and CHAT_TEMPLATE not in manifest.files:
        raise OptionError("--system needs a chat template, and this model has none. Drop it.")


def _mention_unused_defaults(manifest: Manifest, params: SamplingParams) -> None:
    """Name the flags that would apply the checkpoint's own defaults to settings left unset."""
    defaults = SamplingParams()
    flags = []
    for name, checkpoint_value in sampling_defaults(manifest).settings.items():
        default = getattr(defaults, name)
        if getattr(params, name) == default and checkpoint_value != default:
            flags.append(f"--{name.replace('_', '-')} {checkpoint_value}")
    if flags:
        Reporter().say(
            f"The checkpoint's own sampling defaults are not used. For them, add {' '.join(flags)}"
        )


def _read_piped_prompt(raw: bool) -> str:
    data = sys.stdin.buffer.read(_LONGEST_PIPED_PROMPT + 1)
    if len(data) > _LONGEST_PIPED_PROMPT:
        raise PromptError(f"The piped prompt is over {_LONGEST_PIPED_PROMPT:,} bytes. Shorten it.")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as cause:
        raise PromptError(
            f"The piped prompt is not UTF-8, at byte {cause.start}. Convert it."
        ) from cause
    if "\0" in text:
        raise PromptError("The piped prompt has a NUL character, so it is not text. Send UTF-8.")
    # A text to continue loses only the newline that `echo` or an editor puts at its end.
    return text.removesuffix("\n") if raw else text.strip("\n")


def _read_schema(path: Path) -> dict[str, Any]:
    return read_object(user_path(path), OptionError, "Give --json-schema a file with a schema.")


def _parse_token_ids(flag: str, values: list[str] | None) -> list[int]:
    try:
        return [int(entry) for entry in entries(values)]
    except ValueError:
        raise OptionError(f"{flag} takes token ids, as in 2,17. It was given {values}.") from None


def _parse_biases(values: list[str] | None) -> dict[int, float]:
    pairs = []
    try:
        for entry in entries(values):
            token, bias = entry.split("=")
            pairs.append((int(token), float(bias)))
    except ValueError:
        raise OptionError(
            f"--logit-bias takes ID=BIAS, as in 17=-2.5. It was given {values}."
        ) from None
    biases = dict(pairs)
    if len(biases) < len(pairs):
        raise OptionError("--logit-bias names a token twice. Give each one bias.")
    return biases
