"""The settings that decide the step's graph. They hold no weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from redraft.models.decoder import DecoderConfig
from redraft.models.drafters.graph_drafter import GraphDrafterConfig
from redraft.models.experts import MATRICES
from redraft.models.spec import CacheSpec, QuantScheme, Spec
from redraft.models.states import StateSpec
from redraft.plugins.ops.quantized import quantize

# A cache's input is named by one of these prefixes and the index of its layer.
LAYER_CACHE = "past_key_value_"
LAYER_STATE = "past_state_"
DRAFTER_CACHE = "past_drafter_key_value_"


@dataclass(frozen=True)
class StepConfig(Spec, kind="step"):
    decoder: DecoderConfig
    drafter: GraphDrafterConfig | None
    beams: int  # W
    draft_len: int  # D; 0 with no drafter
    max_nodes: int  # M
    chains: int  # how many chains of draft tokens the host may supply for a request
    capacity: int  # of the cache and the rotary tables
    block_size: int  # tokens in a block of a paged cache
    dtype: str
    quantize: str | None
    cache_blocks: int = 0  # in the pool of a paged cache; 0 for a linear one
    int4_block: int = 32  # the weights that share a scale; 32 where a manifest does not say
    quantize_head: bool = True  # the LM head and the drafter are int8 if the layers are quantized
    int8_drafter: bool = False  # the drafter is int8 even if the layers are not quantized
    narrow_scales: bool = False  # int4's scales are rounded to fp16, which a CPU reads faster
    signed_scales: bool = False  # int4's scales may be negative, which fits the weights better
    snapshots: int = 0  # of a hybrid's recurrent states, which the runtime keeps to reuse prefixes
    likely_tokens: int = 0  # that the step reports after each node, for token recycling

    @property
    def layer_caches(self) -> dict[str, CacheSpec | StateSpec]:
        """Each layer's KV cache or recurrent state, by the name of its input."""
        caches = {}
        for index, spec in enumerate(self.decoder.caches):
            prefix = LAYER_STATE if isinstance(spec, StateSpec) else LAYER_CACHE
            caches[f"{prefix}{index}"] = spec
        return caches

    @property
    def caches(self) -> dict[str, CacheSpec | StateSpec]:
        """The layers' caches and then the drafter's, by the names of their inputs."""
        caches = self.layer_caches
        if self.drafter is not None:
            for index, spec in enumerate(self.drafter.caches):
                caches[f"{DRAFTER_CACHE}{index}"] = spec
        return caches

    @property
    def token_caches(self) -> list[CacheSpec]:
        """The KV caches, which grow with the text as a recurrent state does not."""
        return [spec for spec in self.caches.values() if isinstance(spec, CacheSpec)]

    @property
    def token_bytes(self) -> int:
        """The bytes that one token takes in all the KV caches together."""
        total = 0
        for cache in self.token_caches:
            element_bytes = 1 if cache.int8 else getattr(torch, self.dtype).itemsize
            total += cache.heads * cache.slot_size * element_bytes
        return total

    @property
    def scheme(self) -> QuantScheme | None:
        """How a matrix is quantized if its layer names no scheme for it."""
        if not self.quantize:
            return None
        block = self.int4_block if self.quantize == "int4" else 0
        return QuantScheme(self.quantize, block)

    def quantized(self, weight: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
        """The codes and the scales that the build gives a matrix."""
        is_narrowed = self.narrow_scales and scheme.precision == "int4"
        scale_dtype = torch.float16 if is_narrowed else getattr(torch, self.dtype)
        return quantize(
            weight, scheme.precision, scale_dtype, scheme.block, signed=self.signed_scales
        )

    @property
    def precisions(self) -> set[str]:
        """Every precision that the layers' quantized matrices have."""
        layers = self.decoder.layers
        precisions = {scheme.precision for layer in layers for _, scheme in layer.forms}
        if self.quantize:
            precisions.add(self.quantize)
        return precisions

    @property
    def has_fp8_kernels(self) -> bool:
        """Whether a product needs an fp8 kernel. Experts' codes are looked up in a table."""
        if self.quantize == "fp8":
            return True
        return any(
            scheme.precision == "fp8" and name not in MATRICES
            for layer in self.decoder.layers
            for name, scheme in layer.forms
        )
