"""Filling a folder with shards of the model's answers to its own prompts, or to a user's."""

import math
from collections.abc import Sequence
from pathlib import Path

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.tokenization.tokenizer import Tokenizer, end_tokens
from redraft.errors import CheckpointError
from redraft.progress import Reporter
from redraft.training import hardware
from redraft.training.journal import Journal
from redraft.training.options import DATA_DONE, TrainingOptions
from redraft.training.selfplay import GeneratedShard, SelfPlay, longest_conversation
from redraft.training.shards import is_sound, read_shard, shard_path, write_shard
from redraft.training.taps import keep_taps, taps_for

_SHARD_TOKENS = 25_000
_FEWEST_TOKENS = 64  # This many are written even if the time is up.


def write_data(
    options: TrainingOptions,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]] | None,
    folder: Path,
    journal: Journal,
    reporter: Reporter,
) -> int:
    """Add shards to those in `folder` until there are enough tokens or the time is up.

    Return how many shards to train on. They are numbered from 0.
    """
    wanted_tokens = options.tokens or math.inf
    allowed_seconds = options.seconds * DATA_DONE
    shard_tokens = int(min(_SHARD_TOKENS, wanted_tokens))
    is_long_run = allowed_seconds == math.inf and wanted_tokens >= _SHARD_TOKENS
    taps = taps_for(checkpoint.config.decoder) if options.kind == "eagle3" else []

    self_play = None  # The model is loaded only if a shard is missing.
    stored_shards = 0
    stored_tokens = 0
    with reporter.share("Writing training data") as show_progress:

        def should_continue(new_tokens: int) -> bool:
            tokens = stored_tokens + new_tokens
            show_progress(max(tokens / wanted_tokens, journal.seconds / allowed_seconds))
            return journal.seconds < allowed_seconds or tokens < _FEWEST_TOKENS

        while stored_tokens < wanted_tokens:
            path = shard_path(folder, stored_shards)
            if not path.exists():
                if not should_continue(0):
                    break
                if self_play is None:
                    self_play = _self_play(checkpoint, tokenizer, prompts, taps, is_long_run)
                generated = self_play.write_shard(stored_shards, shard_tokens, should_continue)
                if generated is None:
                    break
                _store(generated, path, checkpoint.fingerprint, options.model)
                journal.save()
            stored_tokens += len(read_shard(path, checkpoint.fingerprint).tokens)
            stored_shards += 1
    return stored_shards


def _store(generated: GeneratedShard, path: Path, fingerprint: str, model_name: str) -> None:
    """Write a new shard to `path`, and its taps beside it."""
    if not is_sound(generated.shard):
        raise CheckpointError(
            f"{model_name} computes hidden states that are huge or not numbers, so "
            "its weights are damaged. Download or save the checkpoint again."
        )
    write_shard(path, generated.shard, fingerprint, generated.prompts)
    if generated.tapped is not None:
        keep_taps(path, generated.tapped, fingerprint)


def _self_play(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]] | None,
    taps: Sequence[int] = (),
    is_long_run: bool = False,
) -> SelfPlay:
    """Load the model on the training device, ready to generate. `taps` are layers to record."""
    capacity = longest_conversation(tokenizer, prompts)
    decoder = checkpoint.load_decoder(capacity, hardware.model_dtype(), hardware.training_device())
    decoder.taps = taps
    config = checkpoint.config.decoder
    end_token_ids = end_tokens(checkpoint.end_tokens(), tokenizer, config.vocab_size)
    return SelfPlay(
        decoder, config.caches, tokenizer, end_token_ids, prompts, is_long_run=is_long_run
    )
