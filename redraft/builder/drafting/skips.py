"""The sublayers that self-speculation skips: the user's, or found by a short calibration."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft import backends
from redraft.builder.drafting.sample_text import sample_text
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import OptionError
from redraft.models.decoder import SUBLAYERS, Decoder, DecoderInputs
from redraft.plugins.context import Context
from redraft.progress import Reporter, human_size

_ITEM = re.compile(r"(?:(attention|mlp)\.)?([0-9]{1,6})(?:-([0-9]{1,6}))?")
_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)  # of the weights, that are tried without
_NODE_COST = {False: 0.08, True: 0.005}  # as a share of a plain step, on a CPU and on a GPU


def parse_skips(text: str, layers: int) -> tuple[str, ...]:
    """Each item is a layer or a range of them, for both sublayers or for one: 7, mlp.3-5."""
    chosen = set()
    for item in text.split(","):
        match = _ITEM.fullmatch(item.strip())
        if not match or not int(match[2]) <= int(match[3] or match[2]) < layers:
            raise OptionError(
                f"--skip has {item.strip()[:40]!r}. Give layers from 0 to {layers - 1}, with "
                "commas between, such as 7,attention.8,mlp.3-5."
            )
        indices = range(int(match[2]), int(match[3] or match[2]) + 1)
        chosen |= {f"{kind}.{i}" for kind in SUBLAYERS for i in indices if match[1] in (None, kind)}
    return tuple(name for name in _names(layers) if name in chosen)


@torch.no_grad()
def calibrate(
    checkpoint: Checkpoint, draft_len: int, for_gpu: bool, reporter: Reporter
) -> tuple[str, ...]:
    """Rank the sublayers by how little they turn the hidden state for their size. Then skip more
    and more of them, and keep the set that promises the most speed."""
    needed = 4 * sum(map(math.prod, checkpoint.shapes.values()))
    if needed > backends.host_memory():
        raise OptionError(
            f"Finding the sublayers to skip needs {human_size(needed)} of memory, which this "
            "machine lacks. Name them with --skip."
        )
    with reporter.task("Choosing the sublayers to skip", len(_SHARES) + 1) as advance:
        trial = _Trial(checkpoint)
        wanted, turns = trial.run(skipped=None)
        sizes = {name: sum(w.numel() for w in m.parameters()) for name, m in trial.parts.items()}
        total = sum(sizes.values()) + trial.decoder.embedding.weight.numel()
        ranked = sorted(sizes, key=lambda name: turns[name] / sizes[name])
        advance(1)
        results = []
        for share in _SHARES:
            count = max(
                n for n in range(len(ranked) + 1) if _size(ranked[:n], sizes) <= share * total
            )
            skipped = ranked[: max(count, 1)]
            agreement = float((trial.run(skipped)[0] == wanted).float().mean())
            cost = 1 - _size(skipped, sizes) / total + _NODE_COST[for_gpu]
            results.append((expected_speed(agreement, cost, draft_len), agreement, skipped))
            advance(1)
    speed, agreement, skipped = max(results)
    reporter.say(
        f"Without {len(skipped)} of its {len(sizes)} sublayers the model agrees with itself on "
        f"{agreement:.0%} of tokens, which promises {speed:.2f} times the speed."
        + (" So the runtime will seldom draft; `redraft train` gains more." if speed < 1.05 else "")
    )
    return tuple(name for name in sizes if name in skipped)


def expected_speed(agreement: float, cost: float, draft_len: int) -> float:
    """At the best draft length, where a guess costs `cost` of a plain step."""
    return max(
        sum(agreement**depth for depth in range(length + 1)) / (1 + length * cost)
        for length in range(1, draft_len + 1)
    )


def _names(layers: int) -> list[str]:
    return [f"{kind}.{index}" for index in range(layers) for kind in SUBLAYERS]


def _size(names: list[str], sizes: dict[str, int]) -> int:
    return sum(sizes[name] for name in names)


class _Trial:
    """One text, run whole and then with sublayers off, on the CPU."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, self._tokens = checkpoint.config.decoder, sample_text(checkpoint)
        count = len(self._tokens)
        self.decoder: Decoder = checkpoint.load_decoder(count, torch.float32, torch.device("cpu"))
        parts = [getattr(layer, kind) for layer in self.decoder.layers for kind in SUBLAYERS]
        self.parts = dict(zip(_names(len(config.layers)), parts, strict=True))
        self._caches = [c.empty(torch.zeros(()), 1, 2 * count) for c in config.caches]

    def run(self, skipped: list[str] | None) -> tuple[Tensor, dict[str, float]]:
        """The pick after each token, and how far each sublayer turned the hidden state."""
        decoder, turns = self.decoder, {}
        positions = (text := DecoderInputs.of_text(self._tokens)).depths
        x, rotary = decoder.embed(text, positions), decoder.rotary(positions)
        for name, part in self.parts.items():
            if name in (skipped or ()):
                continue
            kind, index = name.split(".")
            if kind == "attention":
                context = self._context(decoder.windows[int(index)], skipped is not None)
                y, _ = part(x, *rotary, context, self._caches[int(index)])
            else:
                y = x + part(x)
            x, turns[name] = y, float(1 - F.cosine_similarity(x, y).median())
        return decoder.logits(decoder.norm(x)).argmax(-1), turns

    def _context(self, window: int | None, drafting: bool) -> Context:
        """A draft sees the whole model's keys of the earlier tokens, and its own of its own."""
        count = len(self._tokens)
        distance = torch.arange(count)[:, None] - torch.arange(count)
        mask = (distance >= 0) & (distance < (window or count))
        if drafting:
            mask = torch.cat([mask & (distance > 0), distance == 0], dim=1)
            distance = distance.repeat(1, 2)
        context = Context(torch.tensor([count * drafting]), mask[None, None])
        has_alibi = self.decoder.alibi_heads > 0
        return self.decoder.with_alibi(context, distance[None]) if has_alibi else context
