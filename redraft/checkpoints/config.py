"""From a checkpoint's config.json to our decoder's shape, refusing what we do not implement."""

import json
import reprlib
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING

from redraft.checkpoints.quantized_config import read_quantization
from redraft.checkpoints.rotary import Rotary
from redraft.errors import CheckpointError
from redraft.models.families import FAMILIES, MULTIMODAL
from redraft.models.family import Unsupported
from redraft.quiet import quiet_libraries

# Fields that would change the maths, with the values that leave it alone. transformers honours
# these, so any other value is refused.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": (False,),
    "is_encoder_decoder": (False,),
    "attention_chunk_size": (False,),
}
# These belong to other architectures. transformers ignores them, but a checkpoint's code may not.
_FOREIGN_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_activation": ("silu", "swish"),
    "rope_interleaved": (False,),
    "alibi": (False,),
    "use_alibi": (False,),
    "use_logn_attn": (False,),
    "use_dynamic_ntk": (False,),
    "attn_logit_softcapping": (False,),
    "final_logit_softcapping": (False,),
    "clip_qkv": (False,),
    "query_pre_attn_scalar": (False,),
    "attention_multiplier": (False,),
    "num_experts": (False,),
    "num_local_experts": (False,),
    "n_routed_experts": (False,),
    "no_rope_layers": (False,),
    "dual_chunk_attention_config": (False,),
    "use_bidirectional_attention": (False,),
    "use_parallel_residual": (False,),
    "use_qk_norm": (False,),
    "qk_layernorm": (False,),
    "lm_head_bias": (False,),
    "add_cross_attention": (False,),
    "scale_depth": (False,),
    "dim_model_base": (False,),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "scale_emb": (1,),
    "rope_ratio": (1,),
    "rotary_pct": (1,),
}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}  # that per_layer_config may set
_ALIBI_POSITIONS = 1 << 20  # ALiBi itself sets no limit


class ModelConfig:
    """A checked config.json. transformers fills in each family's defaults and old spellings."""

    def __init__(self, raw: dict[str, Any], origin: str) -> None:
        """`raw` is the file's content, and `origin` is its name in messages."""
        self._origin = origin
        self._has_remote_code = bool(raw.get("auto_map"))
        self.warnings: list[str] = []
        self.dtype = str(raw.get("dtype") or raw.get("torch_dtype") or "")
        self.is_multimodal = raw.get("model_type") in MULTIMODAL
        self._rotary: Rotary | None = None
        try:
            self.quantization = read_quantization(raw)
            self.fields = self._text_model_fields(raw) if self.is_multimodal else raw
            self._check_fields(self.fields)
            self.family = FAMILIES[self.fields["model_type"]]
            parsed = self._parse(self.fields)
            self._check_sizes({field: getattr(parsed, field) for field in _SIZES})
            if hasattr(type(parsed), "rope_parameters"):
                self._rotary = Rotary(parsed, self.family.implements, ignore=self._ignore)
            self.decoder = self.family.decoder(parsed)
        except Unsupported as cause:
            raise CheckpointError(f"{origin} {cause}") from None

        if self._rotary:
            self.max_positions = self._rotary.max_positions
            self.rotary_tables(1, 1)  # a bad rotary value should fail now, not in mid-build
        else:
            learned_positions = self.decoder.learned_positions - self.decoder.first_position
            self.max_positions = learned_positions or _ALIBI_POSITIONS

    @property
    def rescaled_after(self) -> int | None:
        """The `max_seq_len` past which rotary scaling would change short answers, if any."""
        return self._rotary.rescaled_after if self._rotary else None

    def rotary_tables(self, capacity: int, max_seq_len: int) -> tuple[Tensor, Tensor]:
        """Return cos and sin, [capacity, rotary size / 2]. `max_seq_len` matters to longrope."""
        assert self._rotary is not None
        try:
            return self._rotary.tables(self.decoder.rotary_size, capacity, max_seq_len)
        except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as cause:
            raise CheckpointError(
                f"{self._origin} has rotary settings that cannot be used ({cause}). "
                "Correct rope_theta and rope_scaling."
            ) from cause

    def _text_model_fields(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Return the config.json that a multimodal model's text model would have on its own."""
        text_config = raw.get("text_config")
        if not isinstance(text_config, dict):
            raise CheckpointError(f"{self._origin} needs text_config as an object. Correct it.")
        parsed = self._parse(raw)
        self.warnings.append(
            f"{self._origin} describes a model that also reads images. The engine holds its text "
            "model alone."
        )
        for name in parsed.architectures or ():
            if not name.endswith(("ForConditionalGeneration", "ForCausalLM")):
                raise Unsupported("architectures", name, "Use a model that writes text.")
        soft_cap = text_config.get("final_logit_softcapping")
        if soft_cap and not raw["model_type"].startswith("gemma4"):  # the others' classes drop it
            raise Unsupported("final_logit_softcapping", soft_cap)
        _check_per_layer_fields(text_config)
        self.dtype = self.dtype or str(text_config.get("dtype") or "")

        # text_config may leave out what has a default, which transformers has filled in.
        required = (*_SIZES, "intermediate_size", "model_type")
        fields = {key: getattr(parsed.text_config, key, None) for key in required}
        fields.update(text_config)
        if "tie_word_embeddings" in raw or not hasattr(parsed.text_config, "tie_word_embeddings"):
            fields["tie_word_embeddings"] = parsed.tie_word_embeddings
        fields["architectures"] = None
        return fields

    def _parse(self, raw: dict[str, Any]) -> Any:
        """Return transformers' config object."""
        try:
            fields = json.loads(json.dumps(raw), object_hook=_untag_float)  # a copy, to be changed
            with quiet_libraries():
                return CONFIG_MAPPING[raw["model_type"]].from_dict(fields)
        except Exception as cause:  # its validators raise classes of several libraries
            reason = " ".join(str(cause).split())
            raise CheckpointError(f"{self._origin} is not valid: {reason} Correct it.") from cause

    def _ignore(self, field: str, value: object) -> None:
        """Warn of a field that transformers ignores, or refuse it if remote code may read it."""
        if self._has_remote_code:
            hint = "Its auto_map names code that may read that. If it does not, remove the key."
            raise Unsupported(field, value, hint)
        self.warnings.append(
            f"Warning: {self._origin} sets {field} to {reprlib.repr(value)}. transformers ignores "
            "that for this family, and so does redraft."
        )

    def _check_fields(self, raw: dict[str, Any]) -> None:
        model_type = raw.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            known = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
            raise Unsupported("model_type", model_type, f"It builds {known}.")
        family = FAMILIES[model_type]

        architectures = raw.get("architectures") or []
        if not isinstance(architectures, list):
            architectures = [architectures]
        allowed = {f"{model_type}forcausallm", *map(str.lower, family.architectures)}
        for name in architectures:
            if str(name).lower() not in allowed:
                raise Unsupported("architectures", name, "Use a causal language model.")

        for field, neutral in (_NEUTRAL_VALUES | _FOREIGN_VALUES).items():
            if raw.get(field) in (None, *neutral) or field in family.implements:
                continue
            if field in _NEUTRAL_VALUES:
                raise Unsupported(field, raw[field])
            self._ignore(field, raw[field])
        self._check_sizes({field: raw.get(field) for field in family.sizes})
        _check_per_layer_fields(raw)

    def _check_sizes(self, sizes: dict[str, object]) -> None:
        for field, size in sizes.items():
            if type(size) is not int or size < 1:
                raise CheckpointError(
                    f"{self._origin} needs {field} as a positive integer, not {size!r}."
                )


def _check_per_layer_fields(raw: dict[str, Any]) -> None:
    """Refuse a per_layer_config that varies anything but the attention's heads."""
    by_layer = raw.get("per_layer_config")
    if not isinstance(by_layer, dict):
        return
    for layer, fields in by_layer.items():
        if not isinstance(fields, dict) or fields.keys() - _PER_LAYER_FIELDS:
            hint = f"Only {' and '.join(sorted(_PER_LAYER_FIELDS))} may differ between layers."
            raise Unsupported("per_layer_config", {layer: fields}, hint)


def _untag_float(value: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
