"""Turning a folder or a hub name into local files."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from redraft.errors import CheckpointError, OptionError
from redraft.format.paths import remedy_for, system_error, user_path
from redraft.quiet import quiet_libraries

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
_SUBFOLDERS = "*/*"
# No build reads these, and a training run may go on writing them. merges.txt is the exception.
_UNREAD_SUFFIXES = (".csv", ".jsonl", ".log", ".md", ".out", ".txt")
_NAMED_TEMPLATES = "additional_chat_templates/*"
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Source:
    """Where a model's files are: a user's folder, or a snapshot in the hub's cache."""

    name: str  # a hub name, or an absolute path
    folder: Path
    revision: str | None  # the commit, for a hub name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the matching files, unless this is a local folder or they are cached."""
        if self.revision is not None:
            with _hub_errors(self.name, self.revision):
                _download(self.name, self.revision, patterns)

    def version(self) -> list[object]:
        """Return a value that changes whenever a file that a build could read does."""
        small_files = sorted({path for kind in _SMALL_FILES for path in self.folder.glob(kind)})
        if self.revision is not None:
            # The commit stands for the weights, which may not be here yet. Users do edit the rest.
            digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in small_files]
            return [self.revision, *digests]
        paths = [*self.folder.iterdir(), *self.folder.glob(_NAMED_TEMPLATES)]
        return [
            _file_version(path)
            for path in sorted(paths)
            if path.is_file() and (path in small_files or _may_be_read(path))
        ]

    def check_hub(self) -> None:
        """Raise if the hub cannot be reached.

        `fetch` falls back to the cache in silence, so call this before reporting a file as missing.
        """
        if self.revision is not None:
            with _hub_errors(self.name, self.revision):
                hub.HfApi().model_info(self.name, revision=self.revision)


def _may_be_read(path: Path) -> bool:
    return not path.name.startswith(".") and path.suffix not in _UNREAD_SUFFIXES


def _file_version(path: Path) -> tuple[object, ...]:
    """A copy may keep a file's size and its time of modification, but not its ctime."""
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def locate(name: str, revision: str | None = None) -> Source:
    """Find a whole model, and refuse an adapter."""
    source = find(name, revision)
    refuse_adapter(source)
    return source


def find(name: str, revision: str | None = None) -> Source:
    """Find a folder, or fetch a hub model's small files. Its weights wait until it is checked."""
    path = user_path(name)
    if name and path.is_dir():
        if revision is not None:
            raise OptionError(f"--revision applies to a hub name, but {name} is a folder. Drop it.")
        user_path(path / "config.json")  # which fails if the folder may not be entered
        return Source(str(path.resolve()), path.resolve(), None)
    if path.is_file():
        raise CheckpointError(f"{name} is a file. Give the folder that holds config.json.")
    with _hub_errors(name, revision):
        folder = _download(name, revision, _SMALL_FILES)
    return Source(name, folder, folder.name)


def refuse_adapter(source: Source) -> None:
    """Refuse a folder with an adapter. transformers would apply it, so it cannot be ignored."""
    if not (source.folder / ADAPTER_CONFIG).exists():
        return
    remedy = (
        "Merge it into its base model with PEFT's merge_and_unload(), save the result with "
        "save_pretrained in a new folder, and give that folder."
    )
    if (source.folder / "config.json").exists():
        remedy += (
            " If the weights beside it are merged already, or you want them without the adapter, "
            f"give a copy of the folder that has no {ADAPTER_CONFIG}. To apply the adapter to "
            "them, build that copy with this folder as --lora."
        )
    raise CheckpointError(
        f"{source.name} holds a PEFT adapter ({ADAPTER_CONFIG}), where a whole model is needed. "
        f"{remedy}"
    )


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Return the snapshot's folder, with the files that match `patterns` in it."""

    def snapshot(*, cached: bool) -> Path:
        folder = hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=_SUBFOLDERS,
            local_files_only=cached,
        )
        return Path(folder)

    try:
        return snapshot(cached=False)
    except OSError:  # after these, the library has already tried the cache
        raise
    except Exception:  # but it has not after an unreadable answer, such as a proxy's
        with suppress(OSError):
            return snapshot(cached=True)
        raise


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        with quiet_libraries(), disable_progress_bars():
            yield
    except Exception as cause:  # an answer that is not the hub's may raise anything
        raise CheckpointError(_explain(cause, name, revision)) from cause


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    """Return the cause and the remedy of a failed request to the hub."""
    # This error says only that the cache had nothing. Its cause says why the cache was tried.
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case hub_errors.HFValidationError():
            return f"There is no folder {name!r}. Check the path."
        case hub_errors.GatedRepoError():
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login`."
            )
        case hub_errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}. Check --revision."
        case hub_errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model on the Hugging Face hub. Check the "
                "spelling; for a private model, run `hf auth login`."
            )
        case hub_errors.HfHubHTTPError():
            reason = _explain_status(error.response.status_code)
        case _:
            reason = _explain_failure(error)
    return f"{name} is not a folder, and is not in the local cache, or not whole. {reason}"


def _explain_status(status: int) -> str:
    match status:
        case HTTPStatus.UNAUTHORIZED:
            return (
                "The hub refuses your token (401). Correct or unset HF_TOKEN, "
                "or run `hf auth logout` and `hf auth login`."
            )
        case HTTPStatus.FORBIDDEN:
            return (
                "The hub, or a proxy before it, forbids access (403). Give your token read "
                "access to this model, or ask whoever runs the network to allow it."
            )
        case HTTPStatus.TOO_MANY_REQUESTS:
            return (
                "The hub is limiting your requests (429). Wait a few minutes; "
                "`hf auth login` raises the limit."
            )
        case _ if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"The hub has a fault of its own ({status}). Try again later."
    return f"The hub answers with the status {status}. Check HF_ENDPOINT and any proxy."


def _explain_failure(error: BaseException) -> str:
    """Explain a failure with no HTTP status. Its message is left out: it may quote the token."""
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids downloading it. Check the spelling, or unset that."
    # huggingface_hub's releases use different HTTP libraries, whose errors have the same names.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"LocalProtocolError", "UnicodeEncodeError"}:
        return "Your token holds a character that no token has. Correct or unset HF_TOKEN."
    failure = system_error(error)
    if kinds & {"TransportError", "InvalidURL"}:
        return (
            f"The hub cannot be reached ({failure.strerror if failure else type(error).__name__}). "
            "Check the connection, HF_ENDPOINT and any proxy."
        )
    if failure:
        return (
            f"Cannot write in {hub.constants.HF_HUB_CACHE}: {failure.strerror}. "
            f"{remedy_for(failure)}, or set HF_HOME to another place."
        )
    return (
        f"What came back is not what the hub sends ({type(error).__name__}), as when a proxy or "
        "a network's sign-in page answers in its place. Check those, and HF_ENDPOINT."
    )
