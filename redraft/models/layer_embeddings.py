"""Per-layer embeddings: each token has a short vector for each layer, which that layer adds in."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from redraft.models.layers import GateLinear
from redraft.models.mlps import ACTIVATIONS
from redraft.models.spec import ModuleSpec, Spec


@dataclass(frozen=True)
class LayerEmbeddingsSpec(Spec, kind="layer_embeddings"):
    rows: int  # of each table
    size: int  # of a token's vector for one layer
    norm: ModuleSpec
    activation: str


class LayerEmbeddings(nn.Module):
    """A vector is a row of the layer's table, plus a projection of the first layer's input."""

    def __init__(self, spec: LayerEmbeddingsSpec, width: int, layers: int) -> None:
        super().__init__()
        self.spec = spec
        # As one table, Gemma 4 E2B's would have more elements than TensorRT can gather from.
        self.tables = nn.ModuleList(nn.Embedding(spec.rows, spec.size) for _ in range(layers))
        self.projection = nn.Linear(width, layers * spec.size, bias=False)
        self.norm = spec.norm.build(spec.size)

    def forward(self, tokens: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """Each layer's vectors, [T, size], for the T `tokens` whose embeddings are x [T, H]."""
        size = self.spec.size
        layers = len(self.tables)
        # A draft model is given the model's tokens, and the model's vocabulary may be padded.
        rows = tokens.clamp(max=self.spec.rows - 1).long()
        looked_up = torch.cat([table(rows) for table in self.tables], dim=1) * size**0.5
        projected = self.projection(x) * x.shape[1] ** -0.5
        projected = self.norm(projected.view(-1, layers, size)).view(-1, layers * size)
        mixed = (projected + looked_up) * 0.5**0.5
        return tuple(mixed.split([size] * layers, dim=1))


class LayerEmbeddingGate(nn.Module):
    """Returns what a layer's own embeddings add to the residual stream, which gates them."""

    def __init__(self, spec: LayerEmbeddingsSpec, width: int) -> None:
        super().__init__()
        self.activation = spec.activation
        self.gate = GateLinear(width, [spec.size], bias=False)
        self.output = GateLinear(spec.size, [width], bias=False)
        self.output_norm = spec.norm.build(width)

    def forward(self, x: Tensor, embeds: Tensor) -> Tensor:
        gated = ACTIVATIONS[self.activation](self.gate(x)) * embeds
        return self.output_norm(self.output(gated))
