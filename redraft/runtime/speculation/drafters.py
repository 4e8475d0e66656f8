"""Which drafter, beside the n-grams, proposes on the host for each kind of engine."""

from collections.abc import Callable
from pathlib import Path

from redraft.format.manifest import Manifest
from redraft.runtime.speculation.draft_model import DraftModel
from redraft.runtime.speculation.host_drafter import HostDrafter
from redraft.runtime.speculation.self_draft import SelfDraft
from redraft.runtime.worker.worker import Worker

HOST_DRAFTERS: dict[str, Callable[[Manifest, Worker], HostDrafter] | None] = {
    "none": None,
    "ngram": None,
    "self": SelfDraft,
    "model": DraftModel,
}


def check_drafter(manifest: Manifest, folder: Path) -> None:
    """Refuse an engine whose drafter this runtime lacks. One inside the graph needs no code."""
    is_in_graph = manifest.step["drafter"] is not None
    if not is_in_graph and manifest.drafter_kind not in HOST_DRAFTERS:
        raise manifest.refusal(folder, f"{folder} has a drafter that only a newer redraft has.")


def host_drafter(manifest: Manifest, worker: Worker) -> HostDrafter | None:
    """None if the engine drafts only inside its graph or with n-grams, or not at all."""
    drafter_class = HOST_DRAFTERS.get(manifest.drafter_kind)
    return drafter_class(manifest, worker) if drafter_class else None
