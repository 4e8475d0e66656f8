"""The first word of `run` and `serve`: an engine's folder, or a model to build an engine from."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from redraft.api import build_recipe
from redraft.cli.common import starting_up
from redraft.errors import EngineError, OptionError
from redraft.format.manifest import MANIFEST
from redraft.format.paths import user_path
from redraft.format.recipe import Recipe
from redraft.format.staging import refuse_unfinished
from redraft.progress import Reporter

ModelOrEngine = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An engine folder, or a checkpoint folder or hub name to build once, into the cache.",
    ),
]

_CHECKPOINT_FILES = ("config.json", "adapter_config.json")
_BUILD_DEFAULTS = {field.name: field.default for field in fields(Recipe) if field.name != "model"}


def choose_engine(model: str, flags: dict[str, Any]) -> Path | Recipe:
    """The engine folder that `model` is, or else how to build it. This loads no torch.

    The build's flags are taken out of `flags`.
    """
    build_flags = {name: flags.pop(name) for name in _BUILD_DEFAULTS}
    if not model:
        raise OptionError("MODEL is empty. Give an engine, a checkpoint folder or a hub name.")
    path = user_path(model)
    if not _is_engine(path):
        _check_could_be_model(model, path)
        return Recipe(model, **build_flags)
    for name, value in build_flags.items():
        if value != _BUILD_DEFAULTS[name]:
            raise OptionError(
                f"--{name.replace('_', '-')} is for building an engine, and {path} is built "
                "already. Drop it, or give the checkpoint in the place of the engine."
            )
    return path


@contextmanager
def engine_folder(engine: Path | Recipe, replicas: int = 1) -> Iterator[Path]:
    """Yield the folder of what `choose_engine` returned, building it if the cache lacks it."""
    if isinstance(engine, Path):
        yield engine
        return
    with starting_up():
        from redraft.builder.engine_cache import cached_engine
    reporter = Reporter()

    def build(folder: Path) -> None:
        build_recipe(engine, folder, reporter, replicas)
        gc.collect()  # or `starting_up` would keep the build's garbage for as long as we run

    with cached_engine(engine, build, reporter, replicas) as folder:
        yield folder


def _is_engine(path: Path) -> bool:
    manifest = path / MANIFEST
    if not manifest.is_file():
        return False
    # A checkpoint may have a file of that name from another tool.
    return not _is_checkpoint(path) or b'"model_fingerprint"' in manifest.read_bytes()


def _is_checkpoint(path: Path) -> bool:
    return any((path / name).exists() for name in _CHECKPOINT_FILES)


def _check_could_be_model(model: str, path: Path) -> None:
    """Refuse a wrong path here, so that it is never taken for a stranger's model on the hub."""
    if path.is_file():
        raise EngineError(f"{path} is a file. Give the folder of an engine or of a checkpoint.")
    if path.is_dir():
        if not _is_checkpoint(path):
            raise EngineError(
                f"{path} is not an engine or a checkpoint: it has no {MANIFEST} and no "
                "config.json. Check the path."
            )
        return
    refuse_unfinished(path)
    if model.startswith(("/", ".", "~")) or model.endswith("/") or model.count("/") > 1:
        raise EngineError(f"There is no folder {model!r}. Check the path.")
    if "/" in model and path.parent.is_dir():
        raise EngineError(
            f"The folder {path.parent} has no {path.name!r}. Check the path. For the hub's model "
            "of that name, run the command from another folder."
        )
