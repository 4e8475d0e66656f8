"""From the value of --drafter to a kind of drafter and the folder of its weights."""

from typing import NamedTuple

from redraft.builder.drafting.bundled import choose_bundled
from redraft.builder.drafting.drafters import DRAFTERS
from redraft.builder.drafting.published_heads import suggest_published_head
from redraft.checkpoints.checkpoint import Checkpoint, read_config
from redraft.checkpoints.drafters.draft_head_keys import relative_kind, relative_refusal
from redraft.checkpoints.drafters.mtp_files import StoredMtpHead, may_have_mtp_head
from redraft.checkpoints.hub import Source, locate
from redraft.errors import CheckpointError
from redraft.progress import Reporter


class SelectedDrafter(NamedTuple):
    kind: str  # a key of DRAFTERS
    source: Source | None = None  # None for a kind that has no weights of its own


def select_drafter(spec: str, checkpoint: Checkpoint, reporter: Reporter) -> SelectedDrafter:
    """`spec` is `auto`, `bundled`, a kind such as `ngram`, or a drafter's folder or hub name."""
    if spec in DRAFTERS and DRAFTERS[spec].matches_config is None:
        return SelectedDrafter(spec)
    if spec not in ("auto", "bundled"):
        return _identify(locate(spec), reporter)
    if spec == "auto" and _has_usable_mtp_head(checkpoint, reporter):
        reporter.say("Drafter: the model's own MTP head")
        return SelectedDrafter("mtp")
    bundled = choose_bundled(checkpoint, reporter, required=spec == "bundled")
    if bundled:
        return SelectedDrafter("redrafter", bundled)
    reporter.say(
        "Drafter: ngram, since no ReDrafter is bundled for this model. `redraft train` makes one."
    )
    if hint := suggest_published_head(checkpoint.source.name):
        reporter.say(hint)
    return SelectedDrafter("ngram")


def _has_usable_mtp_head(checkpoint: Checkpoint, reporter: Reporter) -> bool:
    """A head that is missing or cannot be read stops no build. The user is told why."""
    if not may_have_mtp_head(checkpoint):
        return False
    _ = checkpoint.files  # a fault in the model's own files does stop it
    try:
        StoredMtpHead(checkpoint).check()
    except CheckpointError as cause:
        reporter.say(f"No MTP head is used. {cause}")
        return False
    return True


def _identify(source: Source, reporter: Reporter) -> SelectedDrafter:
    """Tell from its config.json which kind of drafter a folder holds."""
    config = read_config(source)
    if unsupported_kind := relative_kind(config):  # a near relative of EAGLE-3 or DFlash
        raise relative_refusal(source.name, unsupported_kind)
    for name, kind in DRAFTERS.items():
        if kind.matches_config and kind.matches_config(config):
            reporter.say(f"Drafter: {source.name}")
            return SelectedDrafter(name, source)
    raise CheckpointError(
        f"{source.name} has model_type {config.get('model_type')!r}, so it is not a ReDrafter, "
        "an EAGLE-3 or DFlash head, a Gemma 4 assistant, nor a model of a family that redraft "
        "builds. Give another --drafter."
    )
