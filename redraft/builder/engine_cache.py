"""Engines that are built on demand, and kept until something that went into them changes.

A folder's name has two hashes. The first is of the request: the options, the machine and the Python
environment. The second is of the contents: the models' files, redraft's code and the libraries. A
new engine takes the place of those that were built for the same request, so upgrades do not fill
the disk.
"""

import fcntl
import hashlib
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from redraft import backends
from redraft.checkpoints.hub import ADAPTER_CONFIG, Source, find
from redraft.errors import BuildError, EngineError
from redraft.format.manifest import MANIFEST, Manifest
from redraft.format.paths import engine_cache_folder, writing
from redraft.format.recipe import Recipe
from redraft.progress import Reporter

# Matched as prefixes, since builds differ in their names: onnxruntime-gpu, tensorrt_rtx_cu13.
_LIBRARIES = (
    "numpy",
    "onnx",
    "polygraphy",
    "safetensors",
    "sentencepiece",
    "tensorrt",
    "tokenizers",
    "torch",
    "transformers",
)
_SOURCE_PATTERNS = ("**/*.py", "**/*.c", "**/*.h", "bundled/*/*")
# The values of --drafter that name no files. DRAFTERS would tell, but takes seconds to import.
_DRAFTER_KEYWORDS = ("auto", "bundled", "mtp", "ngram", "none", "self")
_HASH_DIGITS = 12
_LONGEST_LABEL = 60


class _Entry(NamedTuple):
    request: str  # the model's name, and the first hash
    contents: str

    @property
    def folder(self) -> Path:
        return engine_cache_folder() / f"{self.request}-{self.contents}"


@contextmanager
def cached_engine(
    recipe: Recipe, build: Callable[[Path], object], reporter: Reporter, replicas: int = 1
) -> Iterator[Path]:
    """Yield the folder of an engine for `recipe`. If there is none yet, `build` writes it.

    No other process deletes the folder while the block runs.
    """
    entry = _entry_for(recipe, replicas)
    if not _is_whole(entry.folder):
        with _only_builder(entry, reporter):
            if not _is_whole(entry.folder):
                reporter.say(f"Building the engine once, in {entry.folder}")
                _remove(entry.folder)  # what is left of it
                _remove_killed_builds(entry)
                build(entry.folder)
                _refuse_if_changed(entry, recipe, replicas)
                _remove_outdated(entry)
    reporter.say(f"Using the engine in {entry.folder}")
    with (entry.folder / MANIFEST).open("rb") as manifest:
        with suppress(OSError):  # where there are no locks, `_remove_outdated` gets none either
            fcntl.flock(manifest, fcntl.LOCK_SH)
        yield entry.folder


def _entry_for(recipe: Recipe, replicas: int) -> _Entry:
    """This asks the hub for each name's commit, and falls back on its cache. It reads no weight."""
    sources = _named_sources(recipe)
    # With full names, one folder is the same model however its path is written.
    names: dict[str, Any] = {option: source.name for option, source in sources.items()}
    options = replace(recipe, **names)
    request = _hash(options.given(), _machine(recipe, replicas), sys.prefix)

    versions = [source.version() for source in sources.values()]
    if (sources["model"].folder / ADAPTER_CONFIG).exists():
        versions.append(_base_model(recipe).version())
    contents = _hash(versions, _source_digest(), _library_versions())

    label = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(options.model).name).strip(".-")
    return _Entry(f"{label[:_LONGEST_LABEL] or 'model'}-{request}", contents)


def _named_sources(recipe: Recipe) -> dict[str, Source]:
    """The files that each of the recipe's options names."""
    sources = {"model": find(recipe.model, recipe.revision)}
    if recipe.lora:
        sources["lora"] = find(recipe.lora)
    if recipe.drafter not in _DRAFTER_KEYWORDS:
        sources["drafter"] = find(recipe.drafter)
    return sources


def _base_model(recipe: Recipe) -> Source:
    """The model of an adapter that was given in the place of one."""
    # Imported late: transformers' configs take seconds to load, and no other start needs them.
    from redraft.checkpoints.checkpoint import open_model

    return open_model(recipe.model, recipe.revision, recipe.lora).source


def _machine(recipe: Recipe, replicas: int) -> tuple[object, ...]:
    """All that a build reads of this machine, to choose its back end, kernels and sizes."""
    gpu = (backends.gpu_name(), backends.gpu_target(), backends.gpu_memory(recipe.ranks))
    if backends.choose_backend(recipe.backend).for_gpu:
        return gpu
    # The kernel keeps a few pages more or fewer at each boot.
    return (*gpu, round(backends.host_memory() / 2**28), replicas)


def _source_digest() -> str:
    """The version would not do, since it stays the same while a checkout is edited or pulled."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _library_versions() -> list[tuple[str, str]]:
    installed = ((package.name, package) for package in distributions())
    return sorted(
        (name, package.version)
        for name, package in installed
        if name and name.lower().startswith(_LIBRARIES)
    )


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_HASH_DIGITS]


def _is_whole(folder: Path) -> bool:
    """False if a file is missing or cut short, as after a cleaning of the cache."""
    try:
        files = Manifest.read(folder).files
        return all((folder / name).stat().st_size == file.size for name, file in files.items())
    except (EngineError, OSError):
        return False


@contextmanager
def _only_builder(entry: _Entry, reporter: Reporter) -> Iterator[None]:
    """Wait for any other process that is building for the same request."""
    path = engine_cache_folder() / f"{entry.request}.lock"
    lock = FileLock(path)
    with writing(path.parent, "XDG_CACHE_HOME"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with reporter.task("Waiting for another process, which is building this engine"):
                lock.acquire()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


def _refuse_if_changed(entry: _Entry, recipe: Recipe, replicas: int) -> None:
    """Delete the new engine if it may have been made from other files than its name says."""
    try:
        if _entry_for(recipe, replicas) != entry:
            raise BuildError(
                f"{recipe.model}, its adapter, its drafter or a library changed during the build. "
                "Wait until it is saved, and try again."
            )
    except BaseException:
        _remove(entry.folder)
        raise


def _remove_killed_builds(entry: _Entry) -> None:
    """Delete the unfinished folders of this request, and of any other that no process is building.

    After a build was killed for lack of memory, the next one usually has other flags.
    """
    _remove_unfinished(entry.request)
    for path in engine_cache_folder().glob("[!.]*.lock"):
        if path.stem == entry.request:
            continue
        with suppress(OSError), FileLock(path, blocking=False):  # a Timeout is an OSError
            _remove_unfinished(path.stem)
            path.unlink()


def _remove_unfinished(request: str) -> None:
    for leftover in engine_cache_folder().glob(f".{request}-*"):
        _remove(leftover)


def _remove_outdated(entry: _Entry) -> None:
    """Delete the request's earlier engines that are not in use."""
    for folder in engine_cache_folder().glob(f"{entry.request}-*"):
        if folder != entry.folder and not _is_in_use(folder):
            _remove(folder)


def _is_in_use(folder: Path) -> bool:
    try:
        with (folder / MANIFEST).open("r+b") as manifest:  # NFS locks only what may be written
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()  # if it is a file
