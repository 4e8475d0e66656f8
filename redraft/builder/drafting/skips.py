"""The sublayers that self-speculation skips: the user's, or found by a short calibration."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft import backends
from redraft.builder.drafting.sample_text import sample_text
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import OptionError
from redraft.models.decoder import SUBLAYERS
from redraft.models.forward_context import DecoderInputs, ForwardContext
from redraft.plugins.context import AttentionContext, Packing
from redraft.progress import Reporter, human_size

_ITEM = re.compile(
    r"(?:(?P<sublayer>attention|mlp)\.)?(?P<first>[0-9]{1,6})(?:-(?P<last>[0-9]{1,6}))?"
)
_SKIPPED_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)  # of the weights, that the calibration tries
# What one more node adds to a step, as a share of a plain step.
_CPU_NODE_COST = 0.08
_GPU_NODE_COST = 0.005


def parse_skips(text: str, layers: int) -> tuple[str, ...]:
    """The sublayers that --skip names, in the model's order.

    Each item is a layer or a range of layers, for both sublayers or for one: "7,mlp.3-5".
    """
    chosen = set()
    for item in text.split(","):
        chosen |= _parse_item(item.strip(), layers)
    return tuple(name for name in _sublayer_names(layers) if name in chosen)


def _parse_item(item: str, layers: int) -> set[str]:
    match = _ITEM.fullmatch(item)
    if match:
        first = int(match["first"])
        last = int(match["last"] or first)
        sublayers = [match["sublayer"]] if match["sublayer"] else SUBLAYERS
        if first <= last < layers:
            return {f"{name}.{index}" for name in sublayers for index in range(first, last + 1)}
    raise OptionError(
        f"--skip has {item[:40]!r}. Give layers from 0 to {layers - 1}, with "
        "commas between, such as 7,attention.8,mlp.3-5."
    )


def _sublayer_names(layers: int) -> list[str]:
    return [f"{name}.{index}" for index in range(layers) for name in SUBLAYERS]


class _Outcome(NamedTuple):
    speed: float  # expected, relative to plain decoding
    agreement: float  # the share of tokens at which the draft's pick is the whole model's
    skipped: list[str]


@torch.no_grad()
def calibrate(
    checkpoint: Checkpoint, draft_len: int, for_gpu: bool, reporter: Reporter
) -> tuple[str, ...]:
    """Choose the sublayers to skip, by running the model on a short text.

    The sublayers are ranked by how little they turn the hidden state for their size. More and more
    of them are skipped, and the set that promises the most speed is kept.
    """
    fp32_bytes = 4 * sum(math.prod(shape) for shape in checkpoint.shapes.values())
    if fp32_bytes > backends.host_memory():
        raise OptionError(
            f"Finding the sublayers to skip needs {human_size(fp32_bytes)} of memory, which this "
            "machine lacks. Name them with --skip."
        )
    node_cost = _GPU_NODE_COST if for_gpu else _CPU_NODE_COST
    with reporter.task("Choosing the sublayers to skip", len(_SKIPPED_SHARES) + 1) as advance:
        trial = _SkipTrial(checkpoint)
        whole = trial.run()
        sizes = {
            name: sum(weight.numel() for weight in sublayer.parameters())
            for name, sublayer in trial.sublayers.items()
        }
        total_size = sum(sizes.values()) + trial.decoder.embedding.weight.numel()
        ranked = sorted(sizes, key=lambda name: whole.turns[name] / sizes[name])
        advance(1)
        outcomes = []
        for share in _SKIPPED_SHARES:
            skipped = _first_that_fit(ranked, sizes, budget=share * total_size)
            agreement = float((trial.run(skipped).picks == whole.picks).float().mean())
            cost = 1 - sum(sizes[name] for name in skipped) / total_size + node_cost
            speed = expected_speed(agreement, cost, draft_len)
            outcomes.append(_Outcome(speed, agreement, skipped))
            advance(1)

    best = max(outcomes)
    message = (
        f"Without {len(best.skipped)} of its {len(sizes)} sublayers the model agrees with itself "
        f"on {best.agreement:.0%} of tokens, which promises {best.speed:.2f} times the speed."
    )
    if best.speed < 1.05:
        message += " So the runtime will seldom draft; `redraft train` gains more."
    reporter.say(message)
    return tuple(name for name in sizes if name in best.skipped)


def _first_that_fit(ranked: Sequence[str], sizes: Mapping[str, int], budget: float) -> list[str]:
    """As many of the first sublayers as fit within `budget` weights, but at least one."""
    chosen = [ranked[0]]
    size = sizes[ranked[0]]
    for name in ranked[1:]:
        size += sizes[name]
        if size > budget:
            break
        chosen.append(name)
    return chosen


def expected_speed(agreement: float, cost: float, draft_len: int) -> float:
    """The speed-up at the best length of draft, up to `draft_len`.

    Each guess is right with the probability `agreement`, and costs `cost` of a plain step.
    """
    return max(
        sum(agreement**depth for depth in range(length + 1)) / (1 + length * cost)
        for length in range(1, draft_len + 1)
    )


class _Pass(NamedTuple):
    picks: Tensor  # the likeliest token after each of the text's
    turns: dict[str, float]  # for each sublayer, the median cosine distance from input to output


def _turn(before: Tensor, after: Tensor) -> float:
    return float(1 - F.cosine_similarity(before, after).median())


class _SkipTrial:
    """One text, run on the CPU: first by the whole model, and then with sublayers skipped.

    A cache has two slots for each token. The whole model fills the first half, and each draft
    writes the second.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config.decoder
        self._tokens = sample_text(checkpoint)
        length = len(self._tokens)
        self.decoder = checkpoint.load_decoder(length, torch.float32, torch.device("cpu"))
        modules = [getattr(layer, name) for layer in self.decoder.layers for name in SUBLAYERS]
        self.sublayers = dict(zip(_sublayer_names(len(config.layers)), modules, strict=True))
        like = self.decoder.embedding.weight
        self._caches = [spec.empty(like, 1, 2 * length) for spec in config.caches]

    def run(self, skipped: Collection[str] = ()) -> _Pass:
        """Run the whole model if nothing is `skipped`, and otherwise a draft at every token."""
        decoder = self.decoder
        inputs = DecoderInputs.of_text(self._tokens)
        positions = inputs.depths
        x = decoder.embed(inputs, positions)
        cos, sin = decoder.rotary(positions)
        layer_embeds = decoder.embed_for_layers(inputs.tokens, x)
        for cache in self._caches:  # a layer may read the cache of one that this draft skips
            cache[:, :, len(positions) :] = 0
        turns = {}
        layer: Any
        for index, layer in enumerate(decoder.layers):
            if f"attention.{index}" not in skipped:
                attention = self._attention_context(decoder.windows[index], bool(skipped))
                shared = decoder.shared_layers[index]
                cache = self._caches[index if shared is None else shared]
                output, _ = layer.attention(x, ForwardContext(attention, cos, sin), cache)
                turns[f"attention.{index}"] = _turn(x, output)
                x = output
            if f"mlp.{index}" not in skipped:
                output = x + layer.mlp(x)
                turns[f"mlp.{index}"] = _turn(x, output)
                x = output
            x = layer.finish(x, layer_embeds[index])
        return _Pass(decoder.logits(decoder.norm(x)).argmax(-1), turns)

    def _attention_context(self, window: int | None, is_draft: bool) -> AttentionContext:
        """In a draft, a token sees the whole model's keys of the earlier tokens, and its own."""
        length = len(self._tokens)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (window or length))
        cached = 0
        if is_draft:
            mask = torch.cat([mask & (distance > 0), distance == 0], dim=1)
            distance = distance.repeat(1, 2)
            cached = length
        packing = Packing.even(1, length, mask.device)
        context = AttentionContext(packing, torch.tensor([cached]), mask[:, None])
        if self.decoder.alibi_heads:
            return self.decoder.with_alibi(context, distance)
        return context
