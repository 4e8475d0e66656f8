"""The model that a server serves: checking its folder, and loading it."""

import reprlib
from pathlib import Path
from typing import Any

from redraft.checkpoints.tokenization.thought_formats import HARMONY
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import EngineError, OptionError, PromptError
from redraft.format.manifest import TOKENIZER, Manifest
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.sampling_defaults import sampling_defaults
from redraft.server.options import ServeOptions


class ServedModel:
    def __init__(self, core: EngineCore, name: str, sampling_defaults: dict[str, Any]) -> None:
        assert core.tokenizer is not None
        self.core = core
        self.manifest = core.manifest
        self.tokenizer: Tokenizer = core.tokenizer
        self.name = name
        self.sampling_defaults = sampling_defaults  # which take the place of OpenAI's


def load_model(folder: Path, options: ServeOptions, reporter: Reporter) -> ServedModel:
    """The caller must close the model's core."""
    defaults = check_servable(folder, options, reporter)
    with reporter.task(f"Loading {folder}"):
        core = EngineCore.open(folder)
    model = ServedModel(core, served_name(core.manifest, options), defaults)
    if options.chat_template is not None:
        model.tokenizer.use_template(options.chat_template)
    _use_formats(model.tokenizer, options)
    return model


def check_servable(folder: Path, options: ServeOptions, reporter: Reporter) -> dict[str, Any]:
    """Refuse what can be refused before the engine is loaded. Return the sampling defaults."""
    manifest = Manifest.read(folder)
    if TOKENIZER not in manifest.files:
        raise EngineError(
            f"{folder} has no tokenizer, and the API is made of text. "
            "Build it from a checkpoint that has one."
        )
    if options.chat_template is not None or options.tool_call_parser or options.reasoning_parser:
        tokenizer = Tokenizer(folder)
        if options.chat_template is not None:
            _check_template(tokenizer, options.chat_template)
        _use_formats(tokenizer, options)
    if options.use_model_defaults and manifest.generation_config is None:
        problem = "--generation-config model needs the checkpoint's sampling defaults"
        raise manifest.refusal(folder, f"{problem}, and this engine was built without them.")
    return _choose_defaults(manifest, options, reporter)


def served_name(manifest: Manifest, options: ServeOptions) -> str:
    """Return --name, or else the checkpoint's hub name or the name of its folder."""
    if options.name:
        return options.name
    checkpoint = manifest.recipe.model
    return Path(checkpoint).name if Path(checkpoint).is_absolute() else checkpoint


def _choose_defaults(
    manifest: Manifest, options: ServeOptions, reporter: Reporter
) -> dict[str, Any]:
    """Return the checkpoint's sampling defaults, unless the options ask for OpenAI's."""
    if options.use_model_defaults is False:
        return {}
    settings, unusable = sampling_defaults(manifest)
    if unusable:
        reporter.say(f"Warning: redraft cannot follow the checkpoint's {_describe(unusable)}.")
    if settings:
        reporter.say(
            f"The checkpoint's sampling defaults apply: {_describe(settings)}. "
            "For OpenAI's, add --generation-config openai"
        )
    return settings


def _check_template(tokenizer: Tokenizer, template: str) -> None:
    """Try the template on one message. The tokenizer is left with that template."""
    if "{{" not in template:
        raise OptionError(
            "--chat-template has no {{ ... }}, so it is no template. Give a Jinja file."
        )
    tokenizer.use_template(template)
    try:
        tokenizer.encode_turns([{"role": "user", "content": "Hello"}])
    except PromptError as fault:
        reason = fault.__cause__ or "it leaves the message out"
        raise OptionError(
            f"--chat-template fails on one message from a user ({reason}). Correct the file."
        ) from fault


def _use_formats(tokenizer: Tokenizer, options: ServeOptions) -> None:
    """Let the flags overrule the formats that the template shows."""
    if not options.tool_call_parser and not options.reasoning_parser:
        return
    tokenizer.use_formats(
        tool_call_parser=options.tool_call_parser, reasoning_parser=options.reasoning_parser
    )
    tool_format = tokenizer.tool_format
    thinks_in_harmony = tokenizer.thought_format == HARMONY
    if tool_format and bool(tool_format.answer_header) != thinks_in_harmony:
        raise OptionError(
            "Harmony is one format for both calls and thoughts. Give --tool-call-parser openai "
            "with --reasoning-parser openai_gptoss, or use neither format."
        )


def _describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={reprlib.repr(value)}" for name, value in settings.items())
