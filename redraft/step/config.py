"""All that decides the step's graph. The weights are apart."""

from dataclasses import dataclass

import torch

from redraft.models.decoder import DecoderConfig
from redraft.models.drafters.graph_drafter import GraphDrafterConfig
from redraft.models.experts import MATRICES
from redraft.models.spec import CacheSpec, QuantScheme, Spec
from redraft.models.states import StateSpec

# The names of the caches' inputs, which the index of the layer follows.
LAYER_CACHE, LAYER_STATE = "past_key_value_", "past_state_"
DRAFTER_CACHE = "past_drafter_key_value_"


@dataclass(frozen=True)
class StepConfig(Spec, kind="step"):
    decoder: DecoderConfig
    drafter: GraphDrafterConfig | None
    beams: int  # W
    draft_len: int  # D; 0 with no drafter
    max_nodes: int  # M
    chains: int  # how many the host may supply
    capacity: int  # of the cache and the rotary tables
    block_size: int  # tokens in a block of a paged cache
    dtype: str
    quantize: str | None
    cache_blocks: int = 0  # in the pool of a paged cache; 0 for a linear one
    int4_block: int = 32  # the weights that share a scale; 32 where a manifest does not say
    quantize_head: bool = True  # and the drafter, when the layers are quantized
    int8_drafter: bool = False  # whatever the layers are

    @property
    def layer_caches(self) -> dict[str, CacheSpec | StateSpec]:
        """By the names of their inputs."""
        return {
            f"{LAYER_STATE if isinstance(spec, StateSpec) else LAYER_CACHE}{index}": spec
            for index, spec in enumerate(self.decoder.caches)
        }

    @property
    def caches(self) -> dict[str, CacheSpec | StateSpec]:
        """The layers' and then the drafter's."""
        own = self.drafter.caches if self.drafter else ()
        return self.layer_caches | {f"{DRAFTER_CACHE}{i}": spec for i, spec in enumerate(own)}

    @property
    def token_caches(self) -> list[CacheSpec]:
        """Those that grow with the text."""
        return [spec for spec in self.caches.values() if isinstance(spec, CacheSpec)]

    @property
    def token_bytes(self) -> int:
        """That those take for each token."""
        size = getattr(torch, self.dtype).itemsize
        return sum(c.heads * c.slot_size * (1 if c.int8 else size) for c in self.token_caches)

    @property
    def form(self) -> QuantScheme | None:
        """Of each matrix that its layer does not name."""
        is_blocked = self.quantize == "int4"
        return QuantScheme(self.quantize, self.int4_block * is_blocked) if self.quantize else None

    @property
    def precisions(self) -> set[str]:
        """Of the layers' quantized matrices."""
        named = {form.precision for layer in self.decoder.layers for _, form in layer.forms}
        return named | ({self.quantize} if self.quantize else set())

    @property
    def has_fp8_kernels(self) -> bool:
        """Experts have none: their codes are looked up in a table."""
        named = (f for layer in self.decoder.layers for n, f in layer.forms if n not in MATRICES)
        return self.quantize == "fp8" or any(form.precision == "fp8" for form in named)
