"""An EAGLE-3 draft head in training. It works on whitened vectors, and has the model's LM head."""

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
from redraft.checkpoints.drafters.draft_head_files import save_eagle3
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.models.drafters.draft_head import Rotary
from redraft.models.drafters.eagle3 import Eagle3, Eagle3Config
from redraft.plugins.ops.attention import soft_capped
from redraft.training.corpus import following
from redraft.training.shards import Shard
from redraft.training.students.piecewise_attention import PiecewiseAttention
from redraft.training.students.student import Student, Whitening, draft_vocabulary
from redraft.training.taps import taps_for

_POSITIONS = 16_384  # This is more than a batch can span.
_FULL_RATE_WIDTH = 576  # Adam moves a wider layer's outputs further, so its learning rate is lower.
_LARGEST_GAP = 4096
_ROWS_AFTER_GAP = 4  # A gap in the positions comes at least this many rows before a start.


@dataclass(frozen=True)
class Eagle3Design:
    """The first two values are the paper's. docs/drafters.md says how the others were chosen."""

    depth: int = 7
    depth_weight: float = 0.8  # the weight of each depth's loss, relative to the depth before
    depth_share: float = 0.5  # the share of one depth's rows that go on to the next
    learning_rate: float = 2e-3
    # The newest token reaches the state only through the values, and a small model has too few.
    least_value_width: int = 1024
    # These are multiples of the hidden size. They keep SmolLM2-135M's draft head within 15 MB.
    mlp_ratio: float = 1.75
    vocabulary_ratio: float = 7.1
    self_logit: float = 12.0  # the initial logit of a position's attention to itself


def draft_head_config(checkpoint: Checkpoint, design: Eagle3Design) -> dict[str, Any]:
    """The contents of the draft head's config.json, in SpecForge's layout."""
    model = checkpoint.config.decoder
    hidden_size = model.hidden_size
    heads = model.attentions[0].heads
    head_size = model.attentions[0].head_size
    divisors = [count for count in range(1, heads) if heads % count == 0]
    wide_enough = [count for count in divisors if count * head_size >= design.least_value_width]
    draft_vocab_size = 128 * round(design.vocabulary_ratio * hidden_size / 128)
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden_size,
        "intermediate_size": 64 * round(design.mlp_ratio * hidden_size / 64),
        "hidden_act": "silu",
        "num_attention_heads": heads,
        "num_key_value_heads": min(wide_enough, default=heads),
        "head_dim": head_size,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "max_position_embeddings": checkpoint.config.max_positions,
        "tie_word_embeddings": False,
        # SGLang runs a draft head in this dtype, and does not convert the model's states to it.
        "torch_dtype": "bfloat16" if checkpoint.config.dtype == "bfloat16" else "float16",
        "vocab_size": model.vocab_size,
        "draft_vocab_size": min(model.vocab_size, 32_000, draft_vocab_size),
        "num_target_layers": len(model.layers),
        "eagle_aux_hidden_state_layer_ids": taps_for(model),
    }


class Eagle3Student(Student):
    """Its data holds pieces of conversations, prompts included.

    Row t of a shard has the token at t + 1, and the model's three taps and final hidden state at t.
    """

    model_head: Tensor  # the LM head's rows for the draft vocabulary, less their mean
    mean_row: Tensor  # that mean

    def __init__(
        self, design: Eagle3Design, checkpoint: Checkpoint, token_counts: Tensor, sample: Shard
    ) -> None:
        """`sample` is some data to fit the whitening to."""
        super().__init__()
        hidden_size = checkpoint.config.decoder.hidden_size
        self.design = design
        self.depth = design.depth
        self.learning_rate = design.learning_rate * min(1, _FULL_RATE_WIDTH / hidden_size)
        self._config_fields = draft_head_config(checkpoint, design)
        self._embedding = checkpoint.embedding_weight()
        self._soft_cap = checkpoint.config.decoder.soft_cap

        self.drafter = _new_draft_head(self._config_fields)
        vocabulary = draft_vocabulary(token_counts, self.drafter.config.draft_vocab_size)
        self.drafter.vocabulary = vocabulary
        lm_head = checkpoint.lm_head_weight()[vocabulary].float()
        # Without their mean the logits are smaller, and so bf16 rounds them less.
        self.register_buffer("model_head", lm_head - lm_head.mean(0))
        self.register_buffer("mean_row", lm_head.mean(0, keepdim=True), persistent=False)
        self._add_whitening(sample)

        # The LM head has too many weights to learn from so little data. This square matrix is
        # trained in its place, and is folded into it at the end.
        self.correction = nn.Linear(hidden_size, hidden_size, bias=False)
        nn.init.eye_(self.correction.weight)
        self._init_attention()

    def _add_whitening(self, sample: Shard) -> None:
        """Whiten the taps and the embeddings on their way in, and undo it at the LM head."""
        drafter = self.drafter
        layer = drafter.layers[0]
        *taps, hidden = sample.hidden.float().split(drafter.config.tap_size, dim=1)
        drafter.tap_norms = nn.ModuleList(Whitening(tap, centre=False) for tap in taps)

        layer.norm.requires_grad_(False)
        normed_embeddings = layer.norm(self._embedding[sample.tokens].float())
        layer.norm = nn.Sequential(layer.norm, Whitening(normed_embeddings, centre=False))

        # The drafter's state is then a whitened guess at the model's next hidden state.
        unwhitening = Whitening(hidden, centre=False).matrix.inverse()
        assert drafter.head is not None
        drafter.head.weight = nn.Parameter(self.model_head @ unwhitening, requires_grad=False)

    @torch.no_grad()
    def _init_attention(self) -> None:
        """Start with an attention that adds the newest token to the state, as it must learn to.

        The queries equal the keys, so each position attends mostly to itself. The values read
        only the first half of the layer's input, which is the token's embedding.
        """
        layer = self.drafter.layers[0]
        spec = layer.spec
        hidden_size = self.drafter.config.hidden_size
        keys, values = layer.key_value.weight.chunk(2)

        key_variance = self.design.self_logit / spec.head_size**0.5 / (2 * hidden_size)
        keys.normal_(std=key_variance**0.5)
        keys_by_head = keys.view(spec.kv_heads, spec.head_size, -1)
        queries_by_head = keys_by_head.repeat_interleave(spec.heads // spec.kv_heads, 0)
        layer.query.weight.copy_(queries_by_head.flatten(0, 1))

        values.zero_()
        values[:, :hidden_size] = nn.init.orthogonal_(torch.empty(len(values), hidden_size))
        nn.init.orthogonal_(layer.output.weight, gain=3**-0.5)  # This is torch's default scale.
        self.drafter.norm.get_parameter("weight").fill_(0.5)

    def forward(self, data: Shard, starts: Tensor, share: float = 1.0) -> Iterator[Tensor]:
        """Yield the logits at each depth of a draft from each start, with teacher forcing.

        Each depth keeps only the first `share` of the rows of the depth before it.
        """
        for state in self._output_states(data, starts, share):
            yield self.drafter.logits(state, nn.Identity())

    def _output_states(self, data: Shard, starts: Tensor, share: float) -> Iterator[Tensor]:
        """Yield the LM head's input at each depth, for the rows that `forward` describes.

        A draft attends to the text up to its start, and then only to its own earlier tokens.
        """
        drafter = self.drafter
        layer = drafter.layers[0]
        device = self.model_head.device
        next_rows = following(data, starts, self.depth).positions
        positions = _positions_with_gaps(data, starts).to(device)
        starts = starts.to(device)
        *taps, _ = data.hidden.to(device).split(drafter.config.tap_size, dim=1)
        state = drafter.state_of([tap.float() for tap in taps])

        def rotary_at(positions: Tensor) -> Rotary:
            cos, sin = drafter.rotary(positions[None])
            return cos.to(state.dtype), sin.to(state.dtype)

        # Every row of the text gives a key and a value, but only the starts go further.
        residual, layer_input = drafter.enter(0, state, self._embed(data.tokens))
        text_keys_values = layer.keys_values(layer_input, rotary_at(positions))
        attention = PiecewiseAttention(text_keys_values, data.answer.to(device), starts)
        residual = residual.index_select(0, starts)
        layer_input = layer_input.index_select(0, starts)

        draft_keys_values: list[Tensor] = []
        for depth in range(self.depth):
            rows = max(1, round(len(starts) * share**depth))
            rotary = rotary_at(positions[starts[:rows]] + depth)
            if depth > 0:
                embedded = self._embed(data.tokens[next_rows[:rows, depth - 1]])
                residual, layer_input = drafter.enter(0, state[:rows], embedded)
                draft_keys_values.append(layer.keys_values(layer_input, rotary))
            attended = attention(layer.queries(layer_input, rotary), draft_keys_values)
            state = layer.finish(residual, attended)
            yield self.correction(drafter.norm(state))

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        """The cross-entropy with the model's distribution, in a weighted sum over the depths.

        A token counts only if it is in its start's piece of text and in the draft vocabulary.
        """
        device = self.model_head.device
        targets = following(data, starts, self.depth)
        target_rows = targets.positions.to(device)
        in_vocabulary = torch.isin(data.tokens.to(device), self.drafter.vocabulary)
        loss_mask = targets.in_answer.to(device) & in_vocabulary[target_rows]

        # All the depths go through the LM head together.
        states = list(self._output_states(data, starts, self.design.depth_share))
        rows_by_depth = []
        weights_by_depth = []
        for depth, state in enumerate(states):
            count = len(state)
            weight = self.design.depth_weight**depth / count
            rows_by_depth.append(target_rows[:count, depth])
            weights_by_depth.append(loss_mask[:count, depth] * weight)

        # A row is the target of several drafts, so its label is computed once and then repeated.
        distinct_rows, label_indexes = torch.cat(rows_by_depth).unique(return_inverse=True)
        hidden = data.hidden.to(device)[distinct_rows, -self.drafter.config.tap_size :].float()
        labels = self.labels(hidden).index_select(0, label_indexes)

        assert self.drafter.head is not None
        # F.cross_entropy is avoided, since a CPU's autocast would copy these wide rows to fp32.
        logprobs = self.drafter.head(torch.cat(states)).log_softmax(-1)
        return -((labels * logprobs).sum(-1) * torch.cat(weights_by_depth)).sum()

    def labels(self, hidden: Tensor) -> Tensor:
        """The model's own distribution over the draft vocabulary, from its hidden states."""
        logits = F.linear(hidden, self.model_head)
        if self._soft_cap:
            # Unlike a softmax, the cap depends on the logits' level, so the mean is put back.
            logits = soft_capped(logits + F.linear(hidden, self.mean_row), self._soft_cap)
        return logits.softmax(-1)

    @torch.no_grad()
    def to_drafter(self) -> Eagle3:
        """Copy the drafter, and fold the whitenings and the correction into its weights."""
        drafter = copy.deepcopy(self.drafter)
        layer = drafter.layers[0]
        hidden_size = drafter.config.hidden_size

        tap_whitenings: Any = drafter.tap_norms
        columns_by_tap = drafter.fc.weight.split(hidden_size, dim=1)
        for whitening, columns in zip(tap_whitenings, columns_by_tap, strict=True):
            whitening.fold_into(columns)
        drafter.tap_norms = nn.ModuleList(nn.Identity() for _ in drafter.tap_norms)

        norm_then_whitening: Any = layer.norm
        norm, token_whitening = norm_then_whitening
        layer.norm = norm
        for projection in (layer.query, layer.key_value):
            token_whitening.fold_into(projection.weight[:, :hidden_size])

        assert drafter.head is not None
        drafter.head.weight.copy_(drafter.head.weight @ self.correction.weight)
        return drafter.requires_grad_(False).cpu()

    def save(self, folder: Path, provenance: Provenance) -> None:
        save_eagle3(self.to_drafter(), self._config_fields, folder, provenance)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].to(self.model_head.device).float()


def _new_draft_head(config_fields: dict[str, Any]) -> Eagle3:
    """An untrained draft head, for the fields of a config.json."""
    model = ModelConfig(config_fields, "the head's config")
    hidden_size = model.decoder.hidden_size
    draft_head = Eagle3Config(
        tapped=tuple(config_fields["eagle_aux_hidden_state_layer_ids"]),
        tap_size=hidden_size,
        hidden_size=hidden_size,
        layers=model.decoder.layers,
        norm=model.decoder.norm,
        positions=_POSITIONS,
        vocab_size=model.decoder.vocab_size,
        draft_vocab_size=config_fields["draft_vocab_size"],
        own_embedding=False,
        own_head=True,
    ).build()
    draft_head.rotary_cos, draft_head.rotary_sin = model.rotary_tables(_POSITIONS, _POSITIONS)
    for weight in draft_head.parameters():
        if weight.dim() == 1:  # These are the norms' weights.
            nn.init.ones_(weight)
    return draft_head


def _positions_with_gaps(data: Shard, starts: Tensor) -> Tensor:
    """Each row's position in its piece of text, with a random gap before the piece's first start.

    The conversations are short, and a draft head that has never met a distant key drafts badly in
    a long context.
    """
    piece = data.answer.long()
    piece_lengths = data.answer.bincount()
    end_rows = piece_lengths.cumsum(0)
    first_rows = end_rows - piece_lengths
    first_starts = end_rows.scatter_reduce(0, piece[starts], starts, "amin")

    # The batch seeds the draws, so that a resumed run makes the same ones.
    generator = torch.Generator().manual_seed(int(data.tokens.sum()))
    place_draws, size_draws = torch.rand(2, len(piece_lengths), generator=generator)
    latest_gap_offsets = (first_starts - first_rows - _ROWS_AFTER_GAP).clamp(min=0)
    gap_rows = first_rows + (place_draws * latest_gap_offsets).long()
    gap_sizes = (_LARGEST_GAP**size_draws).long() - 1  # These are log-uniform.

    rows = torch.arange(len(piece))
    shifts = torch.where(rows >= gap_rows[piece], gap_sizes[piece], 0)
    return rows - first_rows[piece] + shifts
