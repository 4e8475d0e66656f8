"""`redraft.build`, the public face of the builder."""

import os
from pathlib import Path
from typing import Any

from redraft import checks
from redraft.format.paths import user_path
from redraft.format.recipe import Recipe
from redraft.options import keywords_of
from redraft.progress import Reporter, human_size


@keywords_of(Recipe)
def build(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] = Recipe.drafter,
    quiet: bool = False,
    **options: Any,
) -> Path:
    """Build an engine from a checkpoint folder or a hub name, and return the engine's folder.

    The keywords are the flags of `redraft build`. Progress goes to standard error unless `quiet`.
    """
    if "lora" in options:
        options["lora"] = _name(options["lora"])
    recipe = Recipe(_name(model), drafter=_name(drafter), **options)
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise checks.refusal("out", "a path", out)
    # Imported late, so that a mistaken option is refused before torch loads.
    from redraft.builder.build import build_engine
    from redraft.runtime import proof

    folder, reporter = user_path(out), Reporter(quiet)
    manifest = build_engine(recipe, folder, reporter, proof.prove)
    size = human_size(sum(record.size for record in manifest.files.values()))
    reporter.say(f"Wrote {folder} ({size}): {', '.join(manifest.files)} and manifest.json.")
    return folder


def _name(value: str | os.PathLike[str]) -> str:
    """A path object is always a folder, even one called "none" or like a hub model."""
    return str(user_path(value).absolute()) if isinstance(value, os.PathLike) else value
