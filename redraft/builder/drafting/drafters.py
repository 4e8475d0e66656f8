"""The kinds of drafter that an engine can be built with, and what each adds to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from redraft.builder.drafting.assistant import configure_assistant
from redraft.builder.drafting.skips import calibrate, parse_skips
from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.builder.drafting.trial import choose_taps
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters.assistant_files import is_assistant
from redraft.checkpoints.drafters.draft_head_files import StoredDraftHead
from redraft.checkpoints.drafters.draft_head_keys import head_kind, relative_refusal
from redraft.checkpoints.drafters.mtp_files import StoredMtpHead, may_have_mtp_head
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import MODEL_TYPE, StoredDrafter
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError, OptionError
from redraft.models.decoder import SUMMED
from redraft.models.drafters.dflash import DFlashConfig
from redraft.models.drafters.mtp import MtpConfig
from redraft.models.families import FAMILIES, MULTIMODAL
from redraft.models.quantization import matrices_of
from redraft.plugins.ops.quantized import BLOCK

# The runtime uses only as much of a draft as pays, so these defaults are generous.
_NGRAM_DRAFT_LEN = 10
_STEPWISE_DRAFT_LEN = 8  # for `self` and a draft model, which take one call for each token
_NGRAM_CHAINS = 2  # beside a drafter inside the graph
_LIKELY_TOKENS = 8  # as in the paper on token recycling, arXiv 2408.08696
# By the kind of draft head. EAGLE-3's authors use W = 10, D = 8 and M = 60. Each of its depths
# reads the whole draft head, where DFlash's depths share one pass. Each of MTP's also reads the
# model's whole LM head, which is an eighth of what Qwen3.5 9B reads in a step.
_GPU_HEAD_TREES = {
    "eagle3": TreeShape(beams=10, draft_len=7, max_nodes=60),
    "dflash": TreeShape(beams=8, draft_len=15, max_nodes=64),
    "mtp": TreeShape(beams=8, draft_len=4, max_nodes=32),
}
_CPU_HEAD_TREES = {
    "eagle3": TreeShape(beams=4, draft_len=5, max_nodes=16),
    "dflash": TreeShape(beams=4, draft_len=8, max_nodes=16),
    "mtp": TreeShape(beams=4, draft_len=3, max_nodes=12),
}
_PAST_THE_END = 128  # positions that a tree and then a draft can reach beyond max_seq_len


class DrafterKind(NamedTuple):
    configure: Callable[[BuildContext], SpeculativeConfig]
    # For a kind that --drafter gives as a folder: whether a config.json is of this kind.
    matches_config: Callable[[dict[str, Any]], bool] | None = None


def _configure_none(build: BuildContext) -> SpeculativeConfig:
    for name in TreeShape._fields:
        if getattr(build.recipe, name) is not None:
            raise OptionError(
                f"--{name.replace('_', '-')} shapes the draft, but this engine has no drafter. "
                "Drop it, or drop --drafter none."
            )
    return SpeculativeConfig(TreeShape(beams=1, draft_len=0, max_nodes=1), chains=0)


def _configure_ngram(build: BuildContext) -> SpeculativeConfig:
    """The host drafts alone: with n-grams, as beside every drafter, and with recycled tokens."""
    tree = build.tree(_NGRAM_DRAFT_LEN)
    likely_tokens = min(_LIKELY_TOKENS, build.checkpoint.config.decoder.vocab_size)
    return SpeculativeConfig(tree, chains=tree.beams, likely_tokens=likely_tokens)


def _configure_self(build: BuildContext) -> SpeculativeConfig:
    """The model drafts for itself without some sublayers: those of --skip, or calibrated ones."""
    checkpoint = build.checkpoint
    tree = build.tree(_STEPWISE_DRAFT_LEN)
    _refuse_hybrid(checkpoint)
    if build.recipe.skip is None:
        find_skippable = partial(
            calibrate, checkpoint, tree.draft_len, build.for_gpu, build.reporter
        )
    else:
        layer_count = len(checkpoint.config.decoder.layers)
        find_skippable = partial(parse_skips, build.recipe.skip, layer_count)
    return SpeculativeConfig(tree, chains=tree.beams, find_skippable=find_skippable)


def _configure_redrafter(build: BuildContext) -> SpeculativeConfig:
    assert build.source is not None
    stored = StoredDrafter(build.source)
    stored.check_fits(build.checkpoint)
    tree = build.tree(most_beams=stored.config.draft_vocab_size)
    _warn_if_unlike_training(build, stored.provenance, tree)
    return SpeculativeConfig(
        tree,
        chains=_NGRAM_CHAINS,
        graph_drafter=stored.config,
        load_weights=partial(stored.weights, build.checkpoint),
    )


def _configure_draft_head(build: BuildContext) -> SpeculativeConfig:
    """For EAGLE-3 and DFlash."""
    assert build.source is not None
    stored = StoredDraftHead(build.source, build.checkpoint)
    for warning in stored.warnings:
        build.reporter.say(warning)
    # Its rotary tables are made for the engine's length, so its own max_position_embeddings is no
    # limit. Published heads state as few as 2,048.
    max_seq_len = build.max_seq_len
    if build.recipe.max_seq_len is None and stored.rescaled_after is not None:
        max_seq_len = min(max_seq_len, stored.rescaled_after)
    config = stored.config(positions=max_seq_len + _PAST_THE_END)

    default_trees = _GPU_HEAD_TREES if build.for_gpu else _CPU_HEAD_TREES
    default_tree = default_trees[stored.kind]
    # A DFlash head drafts one block of tokens, and can go no deeper.
    depth_limit = config.deepest if isinstance(config, DFlashConfig) else None
    if depth_limit and depth_limit < default_tree.draft_len:
        default_tree = default_tree._replace(draft_len=depth_limit)
    tree = replace(build, default_tree=default_tree).tree(most_beams=config.draft_vocab_size)
    if depth_limit is not None and tree.draft_len > depth_limit:
        raise OptionError(
            f"--draft-len is {tree.draft_len}, but this DFlash head drafts {depth_limit} tokens at "
            "most. Lower it."
        )
    _warn_if_unlike_training(build, stored.provenance, tree)

    load_weights = partial(stored.weights, config, max_seq_len)
    if len(stored.readings) > 1:  # its config.json leaves it open which layers it taps
        config = choose_taps(
            build.checkpoint, config, stored.readings, load_weights, build.reporter
        )
    return SpeculativeConfig(
        tree,
        chains=_NGRAM_CHAINS,
        graph_drafter=config,
        load_weights=load_weights,
        max_seq_len=max_seq_len,
    )


def _configure_mtp(build: BuildContext) -> SpeculativeConfig:
    """The head that comes in the model's own checkpoint."""
    stored = _checked_mtp_head(build.checkpoint)
    config = stored.head_config(positions=build.max_seq_len + _PAST_THE_END)
    default_trees = _GPU_HEAD_TREES if build.for_gpu else _CPU_HEAD_TREES
    tree = replace(build, default_tree=default_trees["mtp"]).tree(most_beams=config.vocab_size)
    if build.recipe.draft_quantize:
        _check_int8_widths(config, build.recipe.ranks)
    if stored.quantized and not (build.recipe.quantize or build.recipe.draft_quantize):
        build.reporter.say(
            "The MTP head's quantized matrices are expanded to the engine's dtype. "
            "--draft-quantize int8 would store them in 8 bits."
        )
    return SpeculativeConfig(
        tree,
        chains=_NGRAM_CHAINS,
        graph_drafter=config,
        load_weights=partial(stored.weights, config, build.max_seq_len),
    )


def _checked_mtp_head(model: Checkpoint) -> StoredMtpHead:
    if not may_have_mtp_head(model):
        raise OptionError(
            f"--drafter mtp is for a Qwen3.5 checkpoint with an MTP head, and {model.source.name} "
            "has none. Use --drafter auto, or write ./mtp if you mean a folder."
        )
    _ = model.files  # a fault in the model's own files is not the head's
    stored = StoredMtpHead(model)
    try:
        stored.check()
    except CheckpointError as cause:
        raise CheckpointError(f"{cause} --drafter ngram builds without the head.") from cause
    return stored


def _check_int8_widths(config: MtpConfig, ranks: int) -> None:
    """An MLP that has experts or is split over ranks cannot be quantized only in part."""
    with torch.device("meta"):
        matrices = matrices_of(config.build().mlp)
    for name, matrix in matrices.items():
        multiple = BLOCK * ranks if f"mlp.{name}" in SUMMED else BLOCK
        if matrix.in_features % multiple:
            raise OptionError(
                f"--draft-quantize needs the MTP head's width of {matrix.in_features} to be a "
                f"multiple of {multiple}. Drop it."
            )


def _configure_draft_model(build: BuildContext) -> SpeculativeConfig:
    assert build.source is not None
    draft = Checkpoint(build.source)
    tree = build.tree(_STEPWISE_DRAFT_LEN)
    _refuse_hybrid(draft)
    # Some older EAGLE heads have the config of a plain model, so only their tensors tell.
    if len(draft.config.decoder.layers) == 1 and "fc.weight" in TensorFiles(draft.source).stored:
        raise relative_refusal(draft.source.name, "EAGLE-1 or EAGLE-2")
    if difference := _vocabulary_difference(build.checkpoint, draft):
        raise CheckpointError(
            f"{draft.source.name} cannot draft for {build.checkpoint.source.name}: {difference}. "
            "Take a draft model with the same tokenizer, or train a drafter with `redraft train`."
        )
    max_seq_len = draft.config.rescaled_after or draft.config.max_positions
    return SpeculativeConfig(tree, chains=tree.beams, draft_model=draft, max_seq_len=max_seq_len)


def _refuse_hybrid(drafting_model: Checkpoint) -> None:
    if drafting_model.config.decoder.is_hybrid:
        raise OptionError(
            f"{drafting_model.source.name} cannot draft, for itself or another model: its "
            "recurrent layers cannot take a wrong guess back. Use --drafter mtp or ngram, a "
            "ReDrafter or a head."
        )


def _warn_if_unlike_training(build: BuildContext, provenance: Provenance, tree: TreeShape) -> None:
    """Warn if the drafter was trained for other weights, or less deep than --draft-len."""
    # A bundled drafter for other weights has been through a trial, whose result was reported.
    is_bundled = build.source is not None and build.source.name == "bundled"
    is_for_other_weights = (
        provenance.base_fingerprint is not None
        and provenance.base_fingerprint != build.checkpoint.fingerprint
    )
    if is_for_other_weights and not is_bundled:
        build.reporter.say(
            f"Warning: the drafter was trained for other weights ({provenance.base_model}). "
            "The text will be right, but it may come slowly."
        )
    depth = provenance.trained_depth
    if build.recipe.draft_len and isinstance(depth, int) and tree.draft_len > depth:
        build.reporter.say(
            f"Warning: the drafter was trained {depth} tokens deep, and guesses worse below."
        )


def _vocabulary_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    """Words for the first difference between the two vocabularies, or None if they match."""
    model_tokenizer = model.load_tokenizer()
    draft_tokenizer = draft.load_tokenizer()
    if model_tokenizer is None and draft_tokenizer is None:
        if model.config.decoder.vocab_size == draft.config.decoder.vocab_size:
            return None
        return "their vocabularies differ in size, and neither has a tokenizer"
    if model_tokenizer is None or draft_tokenizer is None:
        return "only one of them has a tokenizer, so their vocabularies cannot be compared"
    model_vocabulary = model_tokenizer.vocabulary()
    draft_vocabulary = draft_tokenizer.vocabulary()
    for token in sorted(model_vocabulary.keys() | draft_vocabulary.keys()):
        model_text = model_vocabulary.get(token)
        draft_text = draft_vocabulary.get(token)
        if model_text != draft_text:
            return (
                f"token {token} is {draft_text!r} in its vocabulary, and {model_text!r} in the "
                "model's"
            )
    return None


DRAFTERS = {
    "none": DrafterKind(_configure_none),
    "ngram": DrafterKind(_configure_ngram),
    "self": DrafterKind(_configure_self),
    "mtp": DrafterKind(_configure_mtp),
    "redrafter": DrafterKind(
        _configure_redrafter, lambda config: config.get("model_type") == MODEL_TYPE
    ),
    "assistant": DrafterKind(
        partial(configure_assistant, chains=_NGRAM_CHAINS, past_the_end=_PAST_THE_END), is_assistant
    ),
    # These two come before "model", since their configs name a family too.
    "eagle3": DrafterKind(_configure_draft_head, lambda config: head_kind(config) == "eagle3"),
    "dflash": DrafterKind(_configure_draft_head, lambda config: head_kind(config) == "dflash"),
    "model": DrafterKind(
        _configure_draft_model, lambda config: config.get("model_type") in [*FAMILIES, *MULTIMODAL]
    ),
}
