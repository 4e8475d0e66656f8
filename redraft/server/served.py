"""The model that a server serves."""

import reprlib
from pathlib import Path
from typing import Any

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import EngineError, OptionError, PromptError
from redraft.format.manifest import TOKENIZER, Manifest
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.sampling_defaults import sampling_defaults
from redraft.server.options import ServeOptions
from redraft.server.protocol.bodies import ChatBody


class Served:
    def __init__(self, core: EngineCore, name: str, defaults: dict[str, Any]) -> None:
        """`defaults` are the sampling settings that take the place of OpenAI's."""
        assert core.tokenizer is not None
        self.core, self.manifest, self.name, self.defaults = core, core.manifest, name, defaults
        self.tokenizer: Tokenizer = core.tokenizer


def check_servable(folder: Path, options: ServeOptions, reporter: Reporter) -> dict[str, Any]:
    """Refuse what can be refused before the engine is loaded. Return the sampling defaults."""
    if TOKENIZER not in (manifest := Manifest.read(folder)).files:
        raise EngineError(
            f"{folder} has no tokenizer, and the API is made of text. "
            "Build it from a checkpoint that has one."
        )
    if options.template is not None:
        _use_template(Tokenizer(folder), options.template)
    return _defaults(manifest, folder, options.model_defaults, reporter)


def load(folder: Path, options: ServeOptions, reporter: Reporter) -> Served:
    """The caller closes its core."""
    defaults = check_servable(folder, options, reporter)
    with reporter.task(f"Loading {folder}"):
        core = EngineCore.open(folder)
    served = Served(core, name_of(core.manifest, options), defaults)
    if options.template is not None:
        served.tokenizer.use_template(options.template)
    return served


def name_of(manifest: Manifest, options: ServeOptions) -> str:
    model = manifest.recipe.model
    return options.name or (Path(model).name if Path(model).is_absolute() else model)


def _defaults(manifest: Manifest, folder: Path, wanted: bool, reporter: Reporter) -> dict[str, Any]:
    """The checkpoint's sampling defaults if they are `wanted`. Say which go unused."""
    if wanted and manifest.generation_config is None:
        problem = "--generation-config model needs the checkpoint's sampling defaults"
        raise manifest.refusal(folder, f"{problem}, and this engine was built without them.")
    settings, unusable = sampling_defaults(manifest)
    if unusable:
        reporter.say(f"Warning: redraft cannot follow the checkpoint's {_listed(unusable)}.")
    if wanted:
        shown = _listed(settings) or "none, so OpenAI's are used"
        reporter.say(f"The checkpoint's sampling defaults: {shown}.")
        return settings
    if differing := {k: v for k, v in settings.items() if v != ChatBody.model_fields[k].default}:
        reporter.say(
            f"The checkpoint's own sampling defaults ({_listed(differing)}) are not used. "
            "For them, add --generation-config model"
        )
    return {}


def _use_template(tokenizer: Tokenizer, template: str) -> None:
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


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={reprlib.repr(value)}" for name, value in settings.items())
