"""The kinds of drafter that an engine can be built with, and what each adds to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from redraft.builder.drafting.skips import calibrate, parse_skips
from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.builder.drafting.trial import choose_taps
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters.head_files import StoredDraftHead
from redraft.checkpoints.drafters.head_keys import head_kind, relative_refusal
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import MODEL_TYPE, StoredDrafter
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError, OptionError
from redraft.models.drafters.dflash import DFlashConfig
from redraft.models.families import FAMILIES, MULTIMODAL

# The runtime uses only as much of a draft as pays, so these defaults are generous.
_NGRAM_DRAFT_LEN, _STEPWISE_DRAFT_LEN = 10, 8
_NGRAM_CHAINS = 2  # beside a drafter inside the graph
# By the kind of head, and whether it is for a GPU. EAGLE-3's authors use W = 10, D = 8 and M = 60.
# Each of its depths reads the whole head, where DFlash's depths share one pass.
_HEAD_TREES = {
    ("eagle3", True): TreeShape(10, 7, 60),
    ("eagle3", False): TreeShape(4, 5, 16),
    ("dflash", True): TreeShape(8, 15, 64),
    ("dflash", False): TreeShape(4, 8, 16),
}
_PAST_THE_END = 128  # positions that a tree and then a draft can reach beyond max_seq_len


class DrafterKind(NamedTuple):
    configure: Callable[[BuildContext], SpeculativeConfig]
    # For a kind that --drafter gives as a folder: whether a config.json is its own.
    claims: Callable[[dict[str, Any]], bool] | None = None


def _none(build: BuildContext) -> SpeculativeConfig:
    for name in TreeShape._fields:
        if getattr(build.recipe, name) is not None:
            raise OptionError(
                f"--{name.replace('_', '-')} shapes the draft, but this engine has no drafter. "
                "Drop it, or drop --drafter none."
            )
    return SpeculativeConfig(TreeShape(beams=1, draft_len=0, max_nodes=1), chains=0)


def _ngram(build: BuildContext) -> SpeculativeConfig:
    """The runtime looks n-grams up beside every drafter, so this only makes room for them."""
    tree = build.tree(_NGRAM_DRAFT_LEN)
    return SpeculativeConfig(tree, chains=tree.beams)


def _self(build: BuildContext) -> SpeculativeConfig:
    tree, checkpoint = build.tree(_STEPWISE_DRAFT_LEN), build.checkpoint
    _refuse_hybrid(checkpoint)
    if (given := build.recipe.skip) is None:
        skippable = partial(calibrate, checkpoint, tree.draft_len, build.for_gpu, build.reporter)
    else:
        skippable = partial(parse_skips, given, len(checkpoint.config.decoder.layers))
    return SpeculativeConfig(tree, chains=tree.beams, skippable=skippable)


def _refuse_hybrid(drafting: Checkpoint) -> None:
    if drafting.config.decoder.is_hybrid:
        raise OptionError(
            f"{drafting.source.name} cannot draft, for itself or another model: its recurrent "
            "layers cannot take a wrong guess back. Use --drafter ngram, a ReDrafter or a head."
        )


def _redrafter(build: BuildContext) -> SpeculativeConfig:
    assert build.source is not None
    drafter, checkpoint = StoredDrafter(build.source), build.checkpoint
    drafter.check_fits(checkpoint)
    tree = build.tree(most_beams=drafter.config.draft_vocab_size)
    _warn_of_misuse(build, drafter.provenance, tree)
    weights = partial(drafter.weights, checkpoint)
    return SpeculativeConfig(tree, _NGRAM_CHAINS, drafter.config, weights)


def _warn_of_misuse(build: BuildContext, made_for: Provenance, tree: TreeShape) -> None:
    was_tried = build.source is not None and build.source.name == "bundled"
    fingerprint = made_for.base_fingerprint
    if fingerprint is not None and fingerprint != build.checkpoint.fingerprint and not was_tried:
        build.reporter.say(
            f"Warning: the drafter was trained for other weights ({made_for.base_model}). "
            "The text will be right, but it may come slowly."
        )
    trained = made_for.trained_depth
    if build.recipe.draft_len and isinstance(trained, int) and tree.draft_len > trained:
        build.reporter.say(
            f"Warning: the drafter was trained {trained} tokens deep, and guesses worse below."
        )


def _head(build: BuildContext) -> SpeculativeConfig:
    assert build.source is not None
    stored = StoredDraftHead(build.source, build.checkpoint)
    for warning in stored.warnings:
        build.reporter.say(warning)
    config = stored.config(positions=build.max_seq_len + _PAST_THE_END)
    usual = _HEAD_TREES[stored.kind, build.for_gpu]
    deepest = config.deepest if isinstance(config, DFlashConfig) else None
    usual = usual._replace(draft_len=min(usual.draft_len, deepest or usual.draft_len))
    tree = replace(build, usual=usual).tree(most_beams=config.draft_vocab_size)
    if deepest is not None and tree.draft_len > deepest:
        raise OptionError(
            f"--draft-len is {tree.draft_len}, but this DFlash head drafts {deepest} tokens at "
            "most. Lower it."
        )
    _warn_of_misuse(build, stored.provenance, tree)
    weights = partial(stored.weights, config, build.max_seq_len)
    if len(stored.readings) > 1:
        config = choose_taps(build.checkpoint, config, stored.readings, weights, build.reporter)
    return SpeculativeConfig(tree, _NGRAM_CHAINS, config, weights)


def _draft_model(build: BuildContext) -> SpeculativeConfig:
    assert build.source is not None
    draft, tree = Checkpoint(build.source), build.tree(_STEPWISE_DRAFT_LEN)
    _refuse_hybrid(draft)
    # Some of these have the config of a plain model, so only their tensors tell.
    if len(draft.config.decoder.layers) == 1 and "fc.weight" in TensorFiles(draft.source).stored:
        raise relative_refusal(draft.source.name, "EAGLE-1 or EAGLE-2")
    if difference := _vocabulary_difference(build.checkpoint, draft):
        raise CheckpointError(
            f"{draft.source.name} cannot draft for {build.checkpoint.source.name}: {difference}. "
            "Take a draft model with the same tokenizer, or train a drafter with `redraft train`."
        )
    return SpeculativeConfig(tree, chains=tree.beams, draft_model=draft)


def _vocabulary_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    ours, theirs = model.load_tokenizer(), draft.load_tokenizer()
    sizes = [c.config.decoder.vocab_size for c in (model, draft)]
    if ours is None and theirs is None:
        same = sizes[0] == sizes[1]
        return None if same else "their vocabularies differ in size, and neither has a tokenizer"
    if ours is None or theirs is None:
        return "only one of them has a tokenizer, so their vocabularies cannot be compared"
    spelling, other = ours.vocabulary(), theirs.vocabulary()
    for token in sorted(spelling.keys() | other.keys()):
        if (mine := spelling.get(token)) != (its := other.get(token)):
            return f"token {token} is {its!r} in its vocabulary, and {mine!r} in the model's"
    return None


DRAFTERS = {
    "none": DrafterKind(_none),
    "ngram": DrafterKind(_ngram),
    "self": DrafterKind(_self),
    "redrafter": DrafterKind(_redrafter, lambda raw: raw.get("model_type") == MODEL_TYPE),
    # These two come before "model", since their configs name a family too.
    "eagle3": DrafterKind(_head, lambda raw: head_kind(raw) == "eagle3"),
    "dflash": DrafterKind(_head, lambda raw: head_kind(raw) == "dflash"),
    "model": DrafterKind(
        _draft_model, lambda raw: raw.get("model_type") in [*FAMILIES, *MULTIMODAL]
    ),
}
