"""`redraft build`: its flags, and the command that it suggests afterwards."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import redraft
from redraft.backends import TRAITS
from redraft.cli.common import Model, flags_of
from redraft.errors import PromptError
from redraft.format.manifest import TOKENIZER, Manifest
from redraft.format.recipe import Recipe
from redraft.progress import Reporter

_QUESTION = "Why is the sky blue?"


@flags_of(Recipe)
def build(
    model: Model,
    out: Annotated[str, Option(metavar="DIR", help="The engine folder to write.")],
    *,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False,
    **options: Any,
) -> None:
    """Build an engine from a checkpoint."""
    folder = redraft.build(model, out, quiet=quiet, **options)
    backend = TRAITS.get(options["backend"])  # None for `auto`, whose engine runs here
    where = ", on a GPU" if backend and not backend.runs_on_cpu else ""
    Reporter(quiet).say(f"Next{where}: {first_command(folder)}")


def first_command(folder: Path) -> str:
    """A command that asks a new engine a question, or inspects it if it cannot read one."""
    from redraft.checkpoints.tokenization.tokenizer import Tokenizer
    from redraft.runtime.inputs.prompts import encode_prompt

    manifest = Manifest.read(folder)
    path = f"./{folder}" if str(folder).startswith("-") else str(folder)
    if TOKENIZER in manifest.files:
        tokenizer = Tokenizer(folder)
        run_command = ["redraft", "run", path, _QUESTION]
        chat = [{"role": "user", "content": _QUESTION}]
        with suppress(PromptError):
            encode_prompt(chat if tokenizer.has_chat_template else _QUESTION, manifest, tokenizer)
            return shlex.join(run_command)
        # The chat template may be broken, or make the question too long for the engine.
        with suppress(PromptError):
            encode_prompt(_QUESTION, manifest, tokenizer)
            return shlex.join([*run_command, "--raw"])
    return shlex.join(["redraft", "inspect", path])
