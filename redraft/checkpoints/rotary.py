"""A config's rotary settings, and the tables that they give."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from redraft.models.family import LAYER_TYPES, Unsupported, head_sizes
from redraft.quiet import quiet_libraries

# The keys of rope_parameters: those that all kinds of scaling read, and each kind's own.
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_LENGTH_KEYS = {"factor", "original_max_position_embeddings"}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    # It changes nothing up to max_position_embeddings, which is as far as an engine goes.
    "dynamic": {"factor"},
    "llama3": {*_LENGTH_KEYS, "low_freq_factor", "high_freq_factor"},
    "longrope": {*_LENGTH_KEYS, "attention_factor", "short_factor", "long_factor"},
    "yarn": {
        *_LENGTH_KEYS,
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",  # a note from the original YaRN code, which only dynamic YaRN reads
    },
}
# Gemma 4's: of a whole head's frequencies, all but the first `partial_rotary_factor` are zero.
_PROPORTIONAL = "proportional"
# With this key, queries are scaled up by the logarithm of their position, as in Llama 4.
_QUERY_BETA = "llama_4_scaling_beta"
_QUERY_SCALING_KEYS = {_QUERY_BETA, "original_max_position_embeddings", "max_position_embeddings"}


class Rotary:
    """A model's checked rotary settings.

    A model may have several tables, which then lie side by side: one for each of LAYER_TYPES, or
    else one for the keys and then one for the scaled queries.
    """

    def __init__(
        self, parsed: Any, implements: Collection[str], ignore: Callable[[str, object], None]
    ) -> None:
        """`parsed` is transformers' config, and `implements` names the family's optional keys.

        `ignore` is called with each key that would have no effect, and its value.
        """
        self._parsed = parsed
        self._scales_queries = _QUERY_BETA in implements
        # By layer type, or under None if all layers share them.
        self._settings: dict[str | None, dict[str, Any]]
        # By layer type, if their heads differ in size.
        self._head_sizes = head_sizes(parsed) if "per_layer_config" in implements else {}
        if "rope_per_layer_type" in implements:
            kinds = self._head_sizes or LAYER_TYPES
            if not all(isinstance(parsed.rope_parameters.get(kind), dict) for kind in kinds):
                hint = f"It needs an object for each of {', '.join(kinds)}."
                raise Unsupported("rope_parameters", parsed.rope_parameters, hint)
            self._settings = {kind: parsed.rope_parameters[kind] for kind in kinds}
        else:
            self._settings = {None: parsed.rope_parameters}
        for rope in self._settings.values():
            self._check(rope, implements, ignore)

    def _check(
        self,
        rope: dict[str, Any],
        implements: Collection[str],
        ignore: Callable[[str, object], None],
    ) -> None:
        rope_type = rope.get("rope_type")
        keys_by_type = dict(_KEYS_BY_TYPE)
        if self._head_sizes:
            keys_by_type[_PROPORTIONAL] = {"factor"}
        if rope_type not in keys_by_type:
            raise Unsupported("rope_type", rope_type, f"It implements {', '.join(keys_by_type)}.")
        known = {*_COMMON_KEYS, *keys_by_type[rope_type], *implements}
        if self._scales_queries:
            known |= _QUERY_SCALING_KEYS
        for key in sorted(rope.keys() - known):
            if rope[key] is not None:
                ignore(f"rope_scaling's {key}", rope[key])
        # transformers rotates whole heads in every other family, whatever the config says.
        fraction = rope.get("partial_rotary_factor", 1.0)
        if rope_type == _PROPORTIONAL:
            if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
                raise Unsupported("partial_rotary_factor", fraction, "It must be from 0 to 1.")
        elif fraction != 1 and "partial_rotary_factor" not in implements:
            raise Unsupported("partial_rotary_factor", fraction, "This family has no such thing.")

    @property
    def max_positions(self) -> int:
        """The longest context that the model claims. Some configs leave the scaling out of it."""
        stated = self._parsed.max_position_embeddings
        rope = self._settings.get(None)
        if rope is None or rope["rope_type"] not in ("linear", "yarn"):
            return stated
        original = rope.get("original_max_position_embeddings", stated)
        return max(stated, int(original * (rope.get("factor") or 1)))

    @property
    def rescaled_after(self) -> int | None:
        """The `max_seq_len` past which the tables change at every position, if there is one.

        The other kinds of scaling are the same at any length.
        """
        lengths = []
        for rope in self._settings.values():
            if rope["rope_type"] == "longrope":
                lengths.append(rope["original_max_position_embeddings"])
            elif rope["rope_type"] == "dynamic":
                lengths.append(self._parsed.max_position_embeddings)
        return min(lengths, default=None)

    def tables(self, size: int, capacity: int, max_seq_len: int) -> tuple[Tensor, Tensor]:
        """Return cos and sin, each [capacity, size / 2], with a row for each position.

        A model may have several tables, as Gemma 3 has for its two kinds of layer. They lie side by
        side, and `size` is the sum of their widths. `max_seq_len` only picks longrope's factors.
        """
        table_count = len(self._settings)
        if self._scales_queries:
            table_count += 1
        positions = torch.arange(capacity).float()
        tables = []  # each is [2, capacity, frequencies]: the cosines, and then the sines
        for layer_type, rope in self._settings.items():
            width = self._head_sizes.get(str(layer_type), size // table_count)
            frequencies, scale = self._frequencies(layer_type, width, max_seq_len)
            angles = torch.outer(positions, frequencies)
            table = torch.stack([angles.cos(), angles.sin()]) * scale
            tables.append(table)
            if self._scales_queries:
                spans = positions.long() // rope["original_max_position_embeddings"]
                query_scales = 1 + rope[_QUERY_BETA] * spans.log1p()
                tables.append(table * query_scales[:, None])
        cos = torch.cat([table[0] for table in tables], dim=1)
        sin = torch.cat([table[1] for table in tables], dim=1)
        return cos, sin

    def _frequencies(
        self, layer_type: str | None, size: int, max_seq_len: int
    ) -> tuple[Tensor, float]:
        """Return one table's frequencies, [size / 2], and the factor on its cosines and sines."""
        rope = self._settings[layer_type]
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, size, 2).float() / size
            return 1.0 / rope["rope_theta"] ** exponents, 1.0
        compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
        config = self._parsed
        if self._head_sizes:
            config = config.per_layer_config[config.layer_types.index(layer_type)]
        with quiet_libraries():
            return compute(config, seq_len=max_seq_len, layer_type=layer_type)
