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
        options["lora"] = _name_or_path(options["lora"])
    recipe = Recipe(_name_or_path(model), drafter=_name_or_path(drafter), **options)
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise checks.refusal("out", "a path", out)
    folder = user_path(out)
    build_recipe(recipe, folder, Reporter(quiet))
    return folder


def build_recipe(recipe: Recipe, folder: Path, reporter: Reporter, replicas: int = 1) -> None:
    # Imported late, so that a mistaken option is refused before torch loads.
    from redraft.builder.build import build_engine
    from redraft.runtime import proof

    manifest = build_engine(recipe, folder, reporter, proof.prove, replicas)
    size = human_size(sum(record.size for record in manifest.files.values()))
    reporter.say(f"Wrote {folder} ({size}): {', '.join(manifest.files)} and manifest.json.")


def _name_or_path(value: str | os.PathLike[str]) -> str:
    """Make a path object absolute, so that it is never taken for "none" or for a hub name."""
    if isinstance(value, os.PathLike):
        return str(user_path(value).absolute())
    return value
