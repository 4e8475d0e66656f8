"""The config.json of an EAGLE-3 or DFlash head: telling which it is, and checking every key."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from transformers import GenerationConfig, PretrainedConfig

from redraft.checks import Flag, Rule, integers, lists, numbers, one_of, validate
from redraft.errors import CheckpointError, OptionError
from redraft.models.families import FAMILIES

Json = Mapping[str, Any]

EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_Size = Annotated[int, integers(1, 2**24)]
_Index = Annotated[int, integers(0)]
_Ids = Annotated[tuple[int, ...], lists(_Index, "layer ids", 256)]
_Object = Annotated[Any, Rule(dict[str, Any], "an object")]
_LayerType = Annotated[str, one_of(("full_attention", "sliding_attention"))]

# The keys that describe a head's layers, as they would a model's.
LAYER_KEYS: Json = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "head_dim"), _Size),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), _Size),
    **dict.fromkeys(("attention_bias", "mlp_bias"), Flag),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "quantization_config"), _Object),
    "num_hidden_layers": Annotated[int, integers(1, 256)],
    "max_position_embeddings": Annotated[int, integers(1)],
    "hidden_act": Annotated[str, one_of(("silu", "swish"))],
    "rms_norm_eps": Annotated[float, numbers(0, 1)],
    "rope_theta": Annotated[float, numbers(0, 1e30, above=True)],
}
_SHARED: Json = {
    **LAYER_KEYS,
    **dict.fromkeys(("draft_vocab_size", "target_hidden_size", "num_target_layers"), _Size),
    **dict.fromkeys(("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), _Ids),
    "sliding_window": _Size,
    "layer_types": Annotated[tuple[str, ...], lists(_LayerType, "kinds of layer")],
}
# One name means two things. In `eagle_config` an id is a layer's output, and elsewhere its input.
_EAGLE3_OUTPUT_IDS = ("eagle_config", "eagle_aux_hidden_state_layer_ids")
_READ: Mapping[str, Json] = {
    "eagle3": {
        **_SHARED,
        **dict.fromkeys((*EAGLE3_FLAGS, "use_sliding_window"), Flag),
        "model_type": Annotated[str, one_of(("llama", "qwen3"))],
    },
    "dflash": {
        **_SHARED,
        **dict.fromkeys(("sample_from_anchor", "sliding_window_non_causal"), Flag),
        **dict.fromkeys(("is_causal", "causal", "use_swa"), Flag),
        "block_size": Annotated[int, integers(2, 64)],
        "mask_token_id": _Index,
        "target_layer_ids": _Ids,
    },
}
# The objects whose keys are read as if they were at the top. A later one overrides an earlier.
_SECTIONS = {
    "eagle3": ("transformer_layer_config", "eagle_config"),
    "dflash": ("transformer_layer_config", "dflash_config"),
}
# Keys that change the maths, each with the only value that is implemented.
_FIXED = {
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer"), True),
    **dict.fromkeys(("use_last_layernorm", "next_layer_regular"), True),
    **dict.fromkeys(("parallel_draft_step", "partial_rotary_factor"), 1),
    "position_embedding_type": "rope",
}
# Keys for training, for other runtimes, or for the record. transformers' own are added to them.
_HARMLESS = {
    *("auto_map", "torch_dtype", "tie_word_embeddings", "initializer_range", "attention_dropout"),
    *("pretraining_tp", "max_window_layers", "use_sliding_window", "tie_encoder_decoder"),
    *("speculators_config", "speculators_model_type", "speculators_version", "max_anchors"),
    *("embed_requires_grad", "parallel_draft_heads_num_layers", "has_lm_head", "redraft"),
    *("target_model_type", "loss_decay_gamma", "num_anchors", "use_bfloat16", "torchscript"),
}


def head_kind(raw: Json) -> str | None:
    """Which head a config.json describes, if it is one of the two."""
    names = _names(raw)
    if "dflash" in names:
        return "dflash"
    return "eagle3" if "eagle3" in names or "draft_vocab_size" in raw else None


def relative_kind(raw: Json) -> str | None:
    """Which similar method it describes. Some would pass for one of the two, and draft badly."""
    names, inner = _names(raw), raw.get("dflash_config")
    keys = {**raw, **(inner if isinstance(inner, dict) else {})}
    has_mtp = any(key.startswith(("mtp_", "num_nextn_")) for key in raw)
    # EAGLE-1's authors call their head a model of one layer, with a key for the bias of its `fc`.
    like_eagle = "eagle" in names or ("bias" in raw and raw.get("num_hidden_layers") == 1)
    signs = {
        "DSpark": "dspark" in names or keys.get("markov_rank"),
        "DFlash2": "dflash2" in names,
        "Medusa": "medusa" in names or "medusa_num_heads" in raw,
        "P-EAGLE": "peagle" in names,
        "MTP": "mtp" in names or (has_mtp and raw.get("model_type") not in [*FAMILIES]),
        "EAGLE-1 or EAGLE-2": like_eagle and not head_kind(raw),
    }
    return next((name for name, sign in signs.items() if sign), None)


def relative_refusal(name: str, relative: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a drafter for {relative}, which redraft does not implement. "
        "Give an EAGLE-3 or DFlash head as --drafter, or use --drafter ngram."
    )


def checked_keys(raw: Json, kind: str, origin: str) -> dict[str, Any]:
    """The keys that are read, from all sections. `target_layer_ids` names layers' outputs."""
    harmless = {*_HARMLESS, *PretrainedConfig().to_dict(), *GenerationConfig().to_dict()}
    keys, read = {}, _READ[kind]
    sections = {"": {key: raw[key] for key in raw if key not in _SECTIONS[kind]}} | {
        name: _checked(_Object, raw[name], name, origin)
        for name in _SECTIONS[kind]
        if raw.get(name) is not None
    }
    if "transformer_layer_config" in sections:  # then the outer one does not describe the layers
        sections[""].pop("model_type", None)
    for section, entries in sections.items():
        for key, value in entries.items():
            name = f"{section}.{key}".lstrip(".")
            if value in (None, []):
                continue
            if key in read:
                own = "target_layer_ids" if (section, key) == _EAGLE3_OUTPUT_IDS else key
                keys[own] = _checked(read[key], value, name, origin)
            elif value != _FIXED.get(key, False) and key not in harmless and key[:1] != "_":
                raise CheckpointError(
                    f"{origin} sets {name} to {reprlib.repr(value)}, which redraft does not "
                    "implement. Use another head, or remove the key if it changes nothing."
                )
    return keys


def _checked(rule: Any, value: object, name: str, origin: str) -> Any:
    try:
        return validate(rule, value, name)
    except OptionError as cause:
        raise CheckpointError(f"{origin} has a bad {name}: {cause} Correct it.") from cause


def _names(raw: Json) -> str:
    fields = ("architectures", "speculators_model_type", "model_type")
    return str([raw.get(field) for field in fields]).lower()
