"""Trying a graph drafter on a short text, on the CPU, before an engine is built with it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from redraft import backends
from redraft.builder.drafting.sample_text import sample_text
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.models.drafters.draft_head import DraftHeadConfig
from redraft.models.drafters.graph_drafter import GraphDrafterConfig
from redraft.models.forward_context import DecoderInputs
from redraft.models.weights import fill
from redraft.progress import Reporter, human_size
from redraft.step.over_text import drafts_over_text

_MEMORY_SHARE = 0.7  # for the model; the rest is for the drafter, the activations and the system


class DrafterTrial:
    """Scores drafters against the model on one text. The model runs once for all of them."""

    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint) -> None:
        model = checkpoint.config.decoder
        self._tokens = sample_text(checkpoint)
        length = len(self._tokens)
        self._decoder = checkpoint.load_decoder(length, torch.float32, torch.device("cpu"))
        self._decoder.taps = range(len(model.layers) + 1)  # all, since each drafter has its own
        like = self._decoder.embedding.weight
        caches = [spec.empty(like, 1, length) for spec in model.caches]
        self._decoded = self._decoder(DecoderInputs.of_text(self._tokens), caches)
        self._picks = self._decoder.logits(self._decoded.hidden).argmax(-1)

    @torch.no_grad()
    def agreement(self, config: GraphDrafterConfig, weights: Mapping[str, Tensor]) -> float:
        """How often the drafter's first token is the model's pick."""
        with torch.device("meta"):
            drafter = config.build()
        drafter = fill(drafter, weights.items()).float()
        drafts = drafts_over_text(
            drafter,
            following=self._tokens.roll(-1),
            hidden=self._decoded.hidden,
            taps=[self._decoded.taps[tap] for tap in config.taps],
            embed=self._decoder.embedding,
            starts=torch.arange(len(self._tokens) - 1),
            shape=(1, 1),  # one beam of one token
            lm_head=self._decoder.logits,
        )
        guesses = drafts.paths[:, -1, 1]  # the last path is the beam, and it begins with the root
        return float((guesses == self._picks[1:]).float().mean())


def choose_taps(
    checkpoint: Checkpoint,
    config: DraftHeadConfig,
    readings: Sequence[tuple[int, ...]],
    read_weights: Callable[[], Mapping[str, Tensor]],
    reporter: Reporter,
) -> DraftHeadConfig:
    """Return `config` with the taps that draft better, out of two `readings` of its file.

    The first reading is the documented one. It is taken in a tie, or if there is too little
    memory for a trial.
    """
    fp32_bytes = 4 * sum(math.prod(entry.shape) for entry in checkpoint.files.stored.values())
    if fp32_bytes > _MEMORY_SHARE * backends.host_memory():
        reporter.say(
            f"Taps: {list(readings[0])}, the documented reading of the head's config. Trying "
            f"{list(readings[1])} too needs {human_size(fp32_bytes)} of memory, which this machine "
            "cannot spare. Check the engine's acceptance with `redraft verify`."
        )
        return replace(config, tapped=readings[0])
    with reporter.task("Trying both readings of the head's taps"):
        weights = read_weights()
        trial = DrafterTrial(checkpoint)
        shares = {taps: trial.agreement(replace(config, tapped=taps), weights) for taps in readings}
    best, other = sorted(readings, key=lambda taps: -shares[taps])
    reporter.say(
        f"Taps: {list(best)}, with which the head predicts {shares[best]:.0%} of the model's "
        f"tokens in a short trial, against {shares[other]:.0%} with {list(other)}."
    )
    return replace(config, tapped=best)
