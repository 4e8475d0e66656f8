"""An EAGLE-3 head in training. It works on whitened vectors, and its logits are the model's own."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.drafters.head_files import save_eagle3
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.models.drafters.draft_head import Rotary
from redraft.models.drafters.eagle3 import Eagle3, Eagle3Config
from redraft.plugins.attention import soft_capped
from redraft.training.corpus import following
from redraft.training.piecewise import PiecewiseAttention
from redraft.training.shards import Shard
from redraft.training.students.student import Student, Whitening, commonest
from redraft.training.taps import taps_for

_POSITIONS = 16_384  # more than a batch can span
_FULL_RATE_WIDTH = 576  # Adam moves a wider layer's outputs further, so its rate is lower
_LARGEST_GAP = 4096
_NEAR = 4  # rows before a start, which no gap parts from it


@dataclass(frozen=True)
class Eagle3Design:
    """The first two are the paper's. docs/drafters.md says how the others were chosen."""

    depth: int = 7
    depth_weight: float = 0.8  # of each depth's loss, against the one before
    depth_share: float = 0.5  # of the rows of one depth, those that go on to the next
    learning_rate: float = 2e-3
    # The newest token reaches the state only through the values, so a small model's are too few.
    least_value_width: int = 1024
    mlp_ratio: float = 1.75
    vocabulary_ratio: float = 7.1  # these two keep SmolLM2-135M's head within 15 MB
    self_logit: float = 12.0  # at first, of a position's attention to itself


def layer_config(checkpoint: Checkpoint, design: Eagle3Design) -> dict[str, Any]:
    """The head's config.json, in SpecForge's layout."""
    model = checkpoint.config.decoder
    size, attention = model.hidden_size, model.attentions[0]
    heads, wanted = attention.heads, design.least_value_width / attention.head_size
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": size,
        "intermediate_size": 64 * round(design.mlp_ratio * size / 64),
        "hidden_act": "silu",
        "num_attention_heads": heads,
        "num_key_value_heads": min(
            (n for n in range(1, heads) if n >= wanted and heads % n == 0), default=heads
        ),
        "head_dim": attention.head_size,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "max_position_embeddings": checkpoint.config.max_positions,
        "tie_word_embeddings": False,
        # SGLang runs a head in this, and gives it the model's states as they are.
        "torch_dtype": "bfloat16" if checkpoint.config.dtype == "bfloat16" else "float16",
        "vocab_size": model.vocab_size,
        "draft_vocab_size": min(
            model.vocab_size, 32_000, 128 * round(design.vocabulary_ratio * size / 128)
        ),
        "num_target_layers": len(model.layers),
        "eagle_aux_hidden_state_layer_ids": taps_for(model),
    }


class Eagle3Student(Student):
    """Its data holds whole conversations, prompts too, with the taps: see redraft.training.taps."""

    model_head: Tensor
    mean_row: Tensor  # of the model's head, which `model_head` is without

    def __init__(
        self, design: Eagle3Design, checkpoint: Checkpoint, token_counts: Tensor, sample: Shard
    ) -> None:
        super().__init__()
        self.design, self.depth = design, design.depth
        width = checkpoint.config.decoder.hidden_size
        self.learning_rate = design.learning_rate * min(1, _FULL_RATE_WIDTH / width)
        self._fields, self._embedding = (
            layer_config(checkpoint, design),
            checkpoint.embedding_weight(),
        )
        self.drafter = drafter = _new_head(self._fields)
        drafter.vocabulary = commonest(token_counts, drafter.config.draft_vocab_size)
        head = checkpoint.head_weight()[drafter.vocabulary].float()
        self.register_buffer("model_head", head - head.mean(0))  # small logits round less in bf16
        self.register_buffer("mean_row", head.mean(0, keepdim=True), persistent=False)
        self._soft_cap = checkpoint.config.decoder.soft_cap
        *taps, hidden = sample.hidden.float().split(drafter.config.tap_size, dim=1)
        layer = drafter.layers[0]
        tokens = layer.norm.requires_grad_(False)(self._embedding[sample.tokens].float())
        drafter.tap_norms = nn.ModuleList(Whitening(tap, centre=False) for tap in taps)
        layer.norm = nn.Sequential(layer.norm, Whitening(tokens, centre=False))
        # The state is then a whitened guess at the model's next hidden state.
        colouring = Whitening(hidden, centre=False).matrix.inverse()
        assert drafter.head is not None
        drafter.head.weight = nn.Parameter(self.model_head @ colouring, requires_grad=False)
        # The head itself has too many weights for so little data. This folds into it at the end.
        self.correction = nn.Linear(width, width, bias=False)
        nn.init.eye_(self.correction.weight)
        self._attend_to_self()

    @torch.no_grad()
    def _attend_to_self(self) -> None:
        """Start with an attention that adds the newest token to the state, which it must learn."""
        layer, size = self.drafter.layers[0], self.drafter.config.hidden_size
        spec, (keys, values) = layer.spec, layer.key_value.weight.chunk(2)
        keys.normal_(std=(self.design.self_logit / spec.head_size**0.5 / (2 * size)) ** 0.5)
        by_head = keys.view(spec.kv_heads, spec.head_size, -1)
        layer.query.weight.copy_(
            by_head.repeat_interleave(spec.heads // spec.kv_heads, 0).flatten(0, 1)
        )
        values.zero_()[:, :size] = nn.init.orthogonal_(torch.empty(len(values), size))
        nn.init.orthogonal_(layer.output.weight, gain=3**-0.5)  # as large as torch's own start
        self.drafter.norm.get_parameter("weight").fill_(0.5)

    def forward(self, data: Shard, starts: Tensor, share: float = 1.0) -> Iterator[Tensor]:
        """The logits at each depth, fed with the true tokens, for a `share` of the last's rows."""
        return (self.drafter.logits(x, nn.Identity()) for x in self._states(data, starts, share))

    def _states(self, data: Shard, starts: Tensor, share: float) -> Iterator[Tensor]:
        """A row sees the first depth's keys up to its own, and then only its own at each depth."""
        drafter, layer, device = self.drafter, self.drafter.layers[0], self.model_head.device
        ahead = following(data, starts, self.depth)[0]
        positions, starts = _positions(data, starts).to(device), starts.to(device)
        *taps, _ = data.hidden.to(device).split(drafter.config.tap_size, dim=1)
        state = drafter.state_of([tap.float() for tap in taps])

        def rotary(positions: Tensor) -> Rotary:
            cos, sin = drafter.rotary(positions[None])
            return cos.to(state.dtype), sin.to(state.dtype)

        residual, u = drafter.enter(0, state, self._embed(data.tokens))
        known = layer.keys_values(u, rotary(positions))
        attention = PiecewiseAttention(known, data.answer.to(device), starts)
        residual, u = residual.index_select(0, starts), u.index_select(0, starts)
        drafted: list[Tensor] = []
        for depth in range(self.depth):
            rows = max(1, round(len(starts) * share**depth))
            turns = rotary(positions[starts[:rows]] + depth)
            if depth:
                embedded = self._embed(data.tokens[ahead[:rows, depth - 1]])
                residual, u = drafter.enter(0, state[:rows], embedded)
                drafted.append(layer.keys_values(u, turns))
            state = layer.finish(residual, attention(layer.queries(u, turns), drafted))
            yield self.correction(drafter.norm(state))

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        device, size = self.model_head.device, self.drafter.config.tap_size
        ahead, inside = (part.to(device) for part in following(data, starts, self.depth))
        counted = inside & torch.isin(data.tokens.to(device), self.drafter.vocabulary)[ahead]
        states = [*self._states(data, starts, self.design.depth_share)]
        at = torch.cat([ahead[: len(rows), depth] for depth, rows in enumerate(states)])
        weights = torch.cat(
            [
                counted[: len(rows), depth] * (self.design.depth_weight**depth / len(rows))
                for depth, rows in enumerate(states)
            ]
        )
        labelled, label_rows = at.unique(return_inverse=True)
        hidden = data.hidden.to(device)[labelled, -size:].float()
        labels = self.labels(hidden).index_select(0, label_rows)
        assert self.drafter.head is not None
        # Not cross_entropy, for which a CPU's autocast would copy these wide rows to fp32.
        guesses = self.drafter.head(torch.cat(states)).log_softmax(-1)
        return -((labels * guesses).sum(-1) * weights).sum()

    def labels(self, hidden: Tensor) -> Tensor:
        """The model's own distribution over the draft vocabulary."""
        logits = F.linear(hidden, self.model_head)
        if self._soft_cap:  # which depends on the logits' level, and not only on their differences
            logits = soft_capped(logits + F.linear(hidden, self.mean_row), self._soft_cap)
        return logits.softmax(-1)

    @torch.no_grad()
    def graduate(self) -> Eagle3:
        drafter = copy.deepcopy(self.drafter)
        layer, size = drafter.layers[0], drafter.config.hidden_size
        parts: Any = zip(drafter.tap_norms, drafter.fc.weight.split(size, dim=1), strict=True)
        for whitening, columns in parts:
            whitening.fold_into(columns)
        drafter.tap_norms = nn.ModuleList(nn.Identity() for _ in drafter.tap_norms)
        norms: Any = layer.norm
        layer.norm, whitening = norms
        for projection in (layer.query, layer.key_value):
            whitening.fold_into(projection.weight[:, :size])
        assert drafter.head is not None
        drafter.head.weight.copy_(drafter.head.weight @ self.correction.weight)
        return drafter.requires_grad_(False).cpu()

    def save(self, folder: Path, provenance: Provenance) -> None:
        save_eagle3(self.graduate(), self._fields, folder, provenance)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].to(self.model_head.device).float()


def _new_head(fields: dict[str, Any]) -> Eagle3:
    model = ModelConfig(fields, "the head's config")
    size = model.decoder.hidden_size
    head = Eagle3Config(
        tapped=tuple(fields["eagle_aux_hidden_state_layer_ids"]),
        tap_size=size,
        hidden_size=size,
        layers=model.decoder.layers,
        norm=model.decoder.norm,
        positions=_POSITIONS,
        vocab_size=model.decoder.vocab_size,
        draft_vocab_size=fields["draft_vocab_size"],
        own_embedding=False,
        own_head=True,
    ).build()
    head.rotary_cos, head.rotary_sin = model.rotary_tables(_POSITIONS, _POSITIONS)
    for weight in head.parameters():
        if weight.dim() == 1:
            nn.init.ones_(weight)
    return head


def _positions(data: Shard, starts: Tensor) -> Tensor:
    """With a random gap before each piece's first start. The conversations are short, and a head
    that has never met a distant key drafts badly in a long context."""
    generator = torch.Generator().manual_seed(int(data.tokens.sum()))
    piece, lengths = data.answer.long(), data.answer.bincount()
    ends = lengths.cumsum(0)
    first_rows, first_starts = ends - lengths, ends.scatter_reduce(0, piece[starts], starts, "amin")
    where, size = torch.rand(2, len(lengths), generator=generator)
    gap_rows = first_rows + (where * (first_starts - first_rows - _NEAR).clamp(min=0)).long()
    rows, gaps = torch.arange(len(piece)), (_LARGEST_GAP**size).long() - 1
    return rows - first_rows[piece] + (rows >= gap_rows[piece]) * gaps[piece]
