"""Filling a folder with shards, from the model's own prompts or a user's."""

import math
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.tokenization.tokenizer import Tokenizer, end_tokens
from redraft.errors import CheckpointError
from redraft.progress import Reporter
from redraft.training import hardware
from redraft.training.journal import Journal
from redraft.training.options import DATA_DONE, TrainingOptions
from redraft.training.selfplay import SelfPlay, capacity_for
from redraft.training.shards import is_sound, read_shard, shard_path, write_shard
from redraft.training.taps import keep_taps, taps_for

_SHARD_TOKENS = 25_000
_FEWEST_TOKENS = 64  # are written however late it is


def write_data(
    options: TrainingOptions,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]] | None,
    folder: Path,
    journal: Journal,
    reporter: Reporter,
) -> int:
    """Add shards to those in `folder` until there are tokens enough or the time is up."""
    wanted, allowed = options.tokens or math.inf, options.seconds * DATA_DONE
    play, tokens, is_long_run = None, 0, allowed == math.inf and wanted >= _SHARD_TOKENS
    with reporter.share("Writing training data") as show:

        def go_on(written: int) -> bool:
            show(max((tokens + written) / wanted, journal.seconds / allowed))
            return journal.seconds < allowed or tokens + written < _FEWEST_TOKENS

        for index in count():
            path = shard_path(folder, index)
            if tokens >= wanted or not (path.exists() or go_on(0)):
                break
            if not path.exists():
                taps = taps_for(checkpoint.config.decoder) if options.kind == "eagle3" else []
                play = play or _self_play(checkpoint, tokenizer, prompts, taps, is_long_run)
                written = play.write_shard(index, int(min(_SHARD_TOKENS, wanted)), go_on)
                if written is None:
                    break
                shard, its_prompts, tapped = written
                if not is_sound(shard):
                    raise CheckpointError(
                        f"{options.model} computes hidden states that are huge or not numbers, so "
                        "its weights are damaged. Download or save the checkpoint again."
                    )
                write_shard(path, shard, checkpoint.fingerprint, its_prompts)
                if tapped is not None:
                    keep_taps(path, tapped, checkpoint.fingerprint)
                journal.save()
            tokens += len(read_shard(path, checkpoint.fingerprint).tokens)
    return index


def _self_play(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]] | None,
    taps: Sequence[int] = (),
    is_long_run: bool = False,
) -> SelfPlay:
    capacity = capacity_for(tokenizer, prompts)
    decoder = checkpoint.load_decoder(capacity, hardware.model_dtype(), hardware.training_device())
    decoder.taps = taps
    config = checkpoint.config.decoder
    ends = end_tokens(checkpoint.end_tokens(), tokenizer, config.vocab_size)
    return SelfPlay(decoder, config.caches, tokenizer, ends, prompts, is_long_run=is_long_run)
