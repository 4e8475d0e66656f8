"""EAGLE-3 and DFlash draft heads as they are published: their configs and their tensors' names.

A draft head reads the model's hidden states at a few taps. Tap i is the input of layer i, and so
the last tap is the last layer's output.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint, Layout, layout_of, read_config
from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.drafters.draft_head_keys import (
    EAGLE3_FLAGS,
    LAYER_KEYS,
    checked_keys,
    head_kind,
)
from redraft.checkpoints.drafters.provenance import OWN_FIELDS, Provenance
from redraft.checkpoints.hub import Source
from redraft.checkpoints.tensor_files import TensorFiles, save_tensors
from redraft.errors import CheckpointError
from redraft.models.drafters.dflash import DFlashConfig
from redraft.models.drafters.draft_head import DraftHeadConfig
from redraft.models.drafters.eagle3 import Eagle3, Eagle3Config

# Our modules, and the file's modules that make up each. {} is the index of a layer or of a tap.
_NAMES = {
    "fc": ["fc"],
    "norm": ["norm"],
    "embedding": ["embed_tokens"],
    "head": ["lm_head"],
    "input_norm": ["input_norm"],
    "tap_norms.{}": ["fc_norm.{}"],
    "layers.{}.norm": ["layers.{}.input_layernorm"],
    "layers.{}.query": ["layers.{}.self_attn.q_proj"],
    "layers.{}.key_value": ["layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"],
    "layers.{}.output": ["layers.{}.self_attn.o_proj"],
    "layers.{}.query_norm": ["layers.{}.self_attn.q_norm"],
    "layers.{}.key_norm": ["layers.{}.self_attn.k_norm"],
    "layers.{}.mlp.norm": ["layers.{}.post_attention_layernorm"],
    "layers.{}.mlp.gate_up": ["layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"],
    "layers.{}.mlp.down": ["layers.{}.mlp.down_proj"],
}


class StoredDraftHead:
    """A draft head's folder. Making one checks its config, and does not yet fetch its weights."""

    def __init__(self, source: Source, checkpoint: Checkpoint) -> None:
        """`checkpoint` is the model that it will draft for."""
        self.source = source
        self._checkpoint = checkpoint
        self._origin = str(source.folder / "config.json")
        raw = read_config(source)
        self.kind = str(head_kind(raw))
        self.provenance = Provenance.read(raw, self._origin)
        self._keys = checked_keys(raw, self.kind, self._origin)
        if raw.get("speculators_model_type") == "eagle3":
            self._keys.setdefault("norm_before_residual", True)  # as vLLM reads these files
        self._layers_config = self._parse_layers()
        self._check_fits()
        if self.kind == "eagle3":
            self._drop_traits_without_tensors()
        self.warnings = self._layers_config.warnings
        # The sets of taps that the config may mean, with the documented one first.
        self.readings = self._possible_taps()
        # The fields that only this kind's config has.
        self._kind_fields = (
            self._dflash_fields() if self.kind == "dflash" else self._eagle3_fields()
        )

    @property
    def rescaled_after(self) -> int | None:
        return self._layers_config.rescaled_after

    def config(self, positions: int) -> DraftHeadConfig:
        """Return our config for it. This fetches the weights, to see which tensors it has."""
        decoder = self._layers_config.decoder
        stored = self._files.stored
        config_class = DFlashConfig if self.kind == "dflash" else Eagle3Config
        config: DraftHeadConfig = config_class(
            tapped=self.readings[0],
            tap_size=self._checkpoint.config.decoder.hidden_size,
            hidden_size=decoder.hidden_size,
            norm=decoder.norm,
            positions=positions,
            vocab_size=decoder.vocab_size,
            draft_vocab_size=self._keys.get("draft_vocab_size", decoder.vocab_size),
            own_embedding="embed_tokens.weight" in stored and not self._copies_models_embedding(),
            own_head="lm_head.weight" in stored or "d2t" in stored,
            **self._kind_fields,
        )
        for name in ("embed_tokens.weight", "lm_head.weight"):
            if config.tap_size != config.hidden_size and name not in stored:
                raise CheckpointError(
                    f"{self.source.name} lacks the tensor {name}, and is not as wide as the "
                    "model, so it cannot use the model's. Download the head again."
                )
        return config

    def weights(self, config: DraftHeadConfig, max_seq_len: int) -> dict[str, Tensor]:
        """Return the draft head's state dict, checked strictly against the config."""
        files = self._files
        has_midlayer = any(name.startswith("midlayer.") for name in files.stored)
        layout = _layout(config, midlayer=has_midlayer)
        weights = {"vocabulary": self._vocabulary(config)}
        if config.own_head and "lm_head.weight" not in files.stored:
            # It has only a vocabulary, and so takes those rows of the model's LM head.
            del layout["head.weight"]
            weights["head.weight"] = self._checkpoint.lm_head_weight()[weights["vocabulary"]]
        expected = {name: shape for parts in layout.values() for name, shape in parts.items()}
        files.check(expected, ignored=("d2t", "t2d", "embed_tokens.weight", "rotary_emb.inv_freq"))
        for name, parts in layout.items():
            weights[name] = torch.cat([files.read(part) for part in parts])
        cos, sin = self._layers_config.rotary_tables(config.positions, max_seq_len)
        return weights | {"rotary_cos": cos, "rotary_sin": sin}

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self.source)

    def _parse_layers(self) -> ModelConfig:
        """Read the keys that describe its layers as the config of a small Llama or Qwen3."""
        fields = {key: self._keys[key] for key in LAYER_KEYS if key in self._keys}
        if self.kind == "dflash":
            fields["model_type"] = "qwen3"
        else:
            fields["model_type"] = self._keys.get("model_type", "llama")
        heads = fields.get("num_attention_heads")
        if heads:  # a draft head has Llama's defaults for these, and not Qwen3's
            fields.setdefault("head_dim", fields.get("hidden_size", 0) // heads)
            fields.setdefault("num_key_value_heads", heads)
        if fields.get("quantization_config"):
            raise CheckpointError(
                f"{self._origin} is of a quantized head, which redraft does not read. Use the "
                "head's original weights."
            )
        return ModelConfig(fields, self._origin)

    def _drop_traits_without_tensors(self) -> None:
        """A config may keep these from its model, though its trainer built Llama's plain layer."""
        for key, value, ending in (
            ("model_type", "qwen3", "q_norm.weight"),
            ("attention_bias", True, "q_proj.bias"),
        ):
            is_claimed = self._keys.get(key) == value
            if is_claimed and not any(name.endswith(ending) for name in self._files.stored):
                del self._keys[key]
                self._layers_config = self._parse_layers()

    def _check_fits(self) -> None:
        """Require that the config agrees with the model, and with itself."""
        keys = self._keys
        draft = self._layers_config.decoder
        model = self._checkpoint.config.decoder
        model_layers = len(model.layers)
        target_hidden_size = keys.get("target_hidden_size", draft.hidden_size)
        for meaning, made_for, model_has in (
            ("a hidden size", target_hidden_size, model.hidden_size),
            ("a vocabulary", draft.vocab_size, model.vocab_size),
            ("a layer count", keys.get("num_target_layers", model_layers), model_layers),
        ):
            if made_for != model_has:
                raise self._mismatch(f"was made for {meaning} of {made_for}", str(model_has))

        largest_values = {
            "draft_vocab_size": draft.vocab_size,
            "mask_token_id": draft.vocab_size - 1,
        }
        for key, largest in largest_values.items():
            if key in keys and keys[key] > largest:
                raise self._invalid(f"has a {key} of {keys[key]}, beyond its vocab_size")
        if "layer_types" in keys and len(keys["layer_types"]) != len(draft.layers):
            raise self._invalid(f"needs {len(draft.layers)} layer_types, one for each layer")
        if draft.layers[0].full.head_size % 2 or not draft.rotary_size:
            raise self._invalid("needs an even head_dim")

    def _possible_taps(self) -> list[tuple[int, ...]]:
        """Return those of the config's readings whose taps the model has."""
        last_tap = len(self._checkpoint.config.decoder.layers)
        readings = self._tap_readings(model_layers=last_tap)
        possible = [
            tuple(sorted(taps)) for taps in readings if min(taps) >= 0 and max(taps) <= last_tap
        ]
        if not possible:
            raise self._mismatch(f"reads the taps {sorted(readings[0])}", f"taps 0 to {last_tap}")
        if len(possible) < len(readings):
            self.warnings.append(
                f"Taps: {list(possible[0])}, as listed, since the model has no tap {last_tap + 1}."
            )
        return possible

    def _tap_readings(self, model_layers: int) -> list[Sequence[int]]:
        """Return the taps that the config names, in each of the ways in which it can be read."""
        for key in ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"):
            if self._keys.get(key):
                return [self._keys[key]]  # these number the layers' inputs, as taps do
        layer_ids = self._keys.get("target_layer_ids")  # these number the layers' outputs
        if self.kind == "dflash":
            if not layer_ids:
                draft_layers = len(self._layers_config.decoder.layers)
                layer_ids = _default_dflash_layers(model_layers, draft_layers)
            return [[layer + 1 for layer in layer_ids]]
        if layer_ids:
            # Some published EAGLE-3 files mean the layers' inputs by them all the same.
            return [[layer + 1 for layer in layer_ids], layer_ids]
        return [[2, model_layers // 2, model_layers - 3]]  # EAGLE-3's default

    def _eagle3_fields(self) -> dict[str, Any]:
        keys = self._keys
        if "layer_types" in keys:
            has_window = "sliding_attention" in keys["layer_types"]
        else:
            has_window = keys.get("use_sliding_window", False) and "sliding_window" in keys
        if has_window:
            raise CheckpointError(
                f"{self._origin} has a sliding_window, which redraft does not implement for "
                "EAGLE-3. Use another head."
            )
        flags = {flag: keys.get(flag, False) for flag in EAGLE3_FLAGS}
        return {"layers": self._layers_config.decoder.layers, **flags}

    def _dflash_fields(self) -> dict[str, Any]:
        keys = self._keys
        layer_types = keys.get("layer_types")
        layers = []
        causal = []
        for index, layer in enumerate(self._layers_config.decoder.layers):
            is_sliding_type = layer_types is not None and layer_types[index] == "sliding_attention"
            has_window = keys.get("use_swa") or is_sliding_type
            window = self._required("sliding_window") if has_window else None
            layers.append(replace(layer, attention=replace(layer.full, window=window)))
            causal_by_default = has_window and not keys.get("sliding_window_non_causal")
            causal.append(keys.get("is_causal", keys.get("causal", causal_by_default)))
        return {
            "layers": tuple(layers),
            "block_size": self._required("block_size"),
            "mask_token": self._required("mask_token_id"),
            "causal": tuple(causal),
            "sample_from_anchor": keys.get("sample_from_anchor", False),
        }

    def _vocabulary(self, config: DraftHeadConfig) -> Tensor:
        """Return the model's token for each row of the draft head's LM head.

        The file stores these as d2t ("draft to target"): each token less the index of its row.
        """
        rows = torch.arange(config.draft_vocab_size)
        offsets = self._files.read("d2t") if "d2t" in self._files.stored else None
        if offsets is None and config.draft_vocab_size == config.vocab_size:
            return rows
        if offsets is None or offsets.shape != rows.shape or offsets.is_floating_point():
            raise self._bad_d2t(f"needs the tensor d2t, as {len(rows)} integers (draft_vocab_size)")
        tokens = rows + offsets.long()
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise self._bad_d2t(
                f"has a d2t whose offsets lead outside the {config.vocab_size} tokens"
            )
        return tokens

    def _copies_models_embedding(self) -> bool:
        embedding = self._files.read("embed_tokens.weight")
        models_embedding = self._checkpoint.embedding_weight()
        if embedding.shape != models_embedding.shape:
            return False
        return torch.equal(embedding, models_embedding.to(embedding.dtype))

    def _required(self, key: str) -> int:
        if key not in self._keys:
            raise self._invalid(f"needs {key}")
        return self._keys[key]

    def _invalid(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._origin} {problem}. Correct it.")

    def _bad_d2t(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.source.name} {problem}. Check that config.json belongs to these weights."
        )

    def _mismatch(self, claim: str, model_has: str) -> CheckpointError:
        return CheckpointError(
            f"The head {self.source.name} {claim}, but {self._checkpoint.source.name} has "
            f"{model_has}. Use a head that was trained for this model, or train a drafter with "
            "`redraft train`."
        )


def _default_dflash_layers(model_layers: int, draft_layers: int) -> list[int]:
    """Return one of the model's layers for each draft layer, from layer 1 to the third last."""
    if draft_layers == 1:
        return [model_layers // 2]
    span = model_layers - 4
    return [round(1 + index * span / (draft_layers - 1)) for index in range(draft_layers)]


def _layout(config: DraftHeadConfig, *, midlayer: bool) -> Layout:
    """For each of our parameters, return the names and shapes of its parts in the file.

    With `midlayer`, the file's one layer has that name in the place of "layers.0".
    """
    with torch.device("meta"):
        draft_head = config.build()
    hidden_norm = "layers.0.hidden_norm" if isinstance(config, Eagle3Config) else "hidden_norm"
    layout = layout_of(draft_head, _NAMES | {"hidden_norm": [hidden_norm]})
    if not midlayer:
        return layout
    return {
        name: {re.sub(r"^layers\.0", "midlayer", part): shape for part, shape in parts.items()}
        for name, parts in layout.items()
    }


def save_eagle3(
    draft_head: Eagle3, fields: dict[str, Any], folder: Path, provenance: Provenance
) -> None:
    """Write it in fp16, in SpecForge's layout. `fields` are the config's sizes and taps."""
    config = draft_head.config
    tensors: dict[str, Tensor] = {}
    for name, parts in _layout(config, midlayer=True).items():
        row_counts = [shape[0] for shape in parts.values()]
        weights = draft_head.get_parameter(name).half().split(row_counts)
        for part, weight in zip(parts, weights, strict=True):
            tensors[part] = weight.clone()
    tensors["d2t"] = draft_head.vocabulary - torch.arange(config.draft_vocab_size)
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), draft_head.vocabulary)
    save_tensors(tensors, folder / "model.safetensors")
    raw = {"architectures": ["LlamaForCausalLMEagle3"], **fields, OWN_FIELDS: provenance.stored()}
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")
