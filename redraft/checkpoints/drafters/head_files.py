"""EAGLE-3 and DFlash heads as they are published: their configs, and the names of their tensors."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint, layout_of, read_config
from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.drafters.head_keys import EAGLE3_FLAGS, LAYER_KEYS, checked_keys, head_kind
from redraft.checkpoints.drafters.provenance import OWN_FIELDS, Provenance
from redraft.checkpoints.hub import Source
from redraft.checkpoints.tensor_files import TensorFiles, save_tensors
from redraft.errors import CheckpointError
from redraft.models.drafters.dflash import DFlashConfig
from redraft.models.drafters.draft_head import DraftHeadConfig
from redraft.models.drafters.eagle3 import Eagle3, Eagle3Config

# Our modules, and the file's that each is made from. {} is the index of a layer or of a tap.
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
    """Making one checks all that the config can show. Only its methods fetch the weights."""

    def __init__(self, source: Source, checkpoint: Checkpoint) -> None:
        self.source, self._checkpoint = source, checkpoint
        raw, self._origin = read_config(source), str(source.folder / "config.json")
        self.kind, self.provenance = str(head_kind(raw)), Provenance.read(raw, self._origin)
        self._keys = keys = checked_keys(raw, self.kind, self._origin)
        if raw.get("speculators_model_type") == "eagle3":
            keys.setdefault("norm_before_residual", True)  # as vLLM reads these files
        given = {key: keys[key] for key in LAYER_KEYS if key in keys}
        given["model_type"] = "qwen3" if self.kind == "dflash" else keys.get("model_type", "llama")
        if heads := given.get("num_attention_heads"):  # Qwen3's defaults are not a head's
            given.setdefault("head_dim", given.get("hidden_size", 0) // heads)
            given.setdefault("num_key_value_heads", heads)
        if given.get("quantization_config"):
            raise CheckpointError(
                f"{self._origin} is of a quantized head, which redraft does not read. Use the "
                "head's original weights."
            )
        self._model = ModelConfig(given, self._origin)
        self.warnings = self._model.warnings
        self._check_fits()
        self.readings = self._readings()  # of the taps: the documented one first
        self._own_fields = self._dflash() if self.kind == "dflash" else self._eagle3()

    def config(self, positions: int) -> DraftHeadConfig:
        own, stored = self._model.decoder, self._files.stored
        config: DraftHeadConfig = (DFlashConfig if self.kind == "dflash" else Eagle3Config)(
            tapped=self.readings[0],
            tap_size=self._checkpoint.config.decoder.hidden_size,
            hidden_size=own.hidden_size,
            norm=own.norm,
            positions=positions,
            vocab_size=own.vocab_size,
            draft_vocab_size=self._keys.get("draft_vocab_size", own.vocab_size),
            own_embedding="embed_tokens.weight" in stored and not self._has_models_embedding(),
            own_head="lm_head.weight" in stored or "d2t" in stored,
            **self._own_fields,
        )
        for name in ("embed_tokens.weight", "lm_head.weight"):
            if config.tap_size != config.hidden_size and name not in stored:
                raise CheckpointError(
                    f"{self.source.name} lacks the tensor {name}, and is not as wide as the "
                    "model, so it cannot use the model's. Download the head again."
                )
        return config

    def weights(self, config: DraftHeadConfig, max_seq_len: int) -> dict[str, Tensor]:
        """The head's state dict, checked strictly against the config."""
        files = self._files
        layout = _layout(config, midlayer=any(n.startswith("midlayer.") for n in files.stored))
        weights = {"vocabulary": self._vocabulary(config)}
        if config.own_head and "lm_head.weight" not in files.stored:
            del layout["head.weight"]
            weights["head.weight"] = self._checkpoint.head_weight()[weights["vocabulary"]]
        expected = {name: shape for parts in layout.values() for name, shape in parts.items()}
        files.check(expected, ignored=("d2t", "t2d", "embed_tokens.weight", "rotary_emb.inv_freq"))
        weights |= {name: torch.cat([*map(files.read, parts)]) for name, parts in layout.items()}
        tables = self._model.rotary_tables(config.positions, max_seq_len)
        return weights | dict(zip(("rotary_cos", "rotary_sin"), tables, strict=True))

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self.source)

    def _check_fits(self) -> None:
        own, model, keys = self._model.decoder, self._checkpoint.config.decoder, self._keys
        layers = len(model.layers)
        sizes = {
            "a hidden size": (keys.get("target_hidden_size", own.hidden_size), model.hidden_size),
            "a vocabulary": (own.vocab_size, model.vocab_size),
            "a layer count": (keys.get("num_target_layers", layers), layers),
        }
        for meaning, (made_for, has) in sizes.items():
            if made_for != has:
                raise self._misfit(f"was made for {meaning} of {made_for}", str(has))
        for key, most in (("draft_vocab_size", 0), ("mask_token_id", 1)):
            if keys.get(key, 0) > own.vocab_size - most:
                raise self._invalid(f"has a {key} of {keys[key]}, beyond its vocab_size")
        if len(keys.get("layer_types", own.layers)) != len(own.layers):
            raise self._invalid(f"needs {len(own.layers)} layer_types, one for each layer")
        if own.layers[0].full.head_size % 2 or not own.rotary_size:
            raise self._invalid("needs an even head_dim")

    def _readings(self) -> list[tuple[int, ...]]:
        keys, layers = self._keys, len(self._checkpoint.config.decoder.layers)
        inputs = keys.get("eagle_aux_hidden_state_layer_ids") or keys.get(
            "aux_hidden_state_layer_ids"
        )
        outputs = keys.get("target_layer_ids")
        if inputs:
            readings = [inputs]
        elif self.kind == "dflash":
            gaps = len(self._model.decoder.layers) - 1
            spread = [round(1 + i * (layers - 4) / gaps) for i in range(gaps + 1) if gaps]
            readings = [[layer + 1 for layer in outputs or spread or [layers // 2]]]
        elif outputs:  # some published files mean the layers' inputs by these
            readings = [[layer + 1 for layer in outputs], outputs]
        else:
            readings = [[2, layers // 2, layers - 3]]
        possible = [tuple(sorted(r)) for r in readings if min(r) >= 0 and max(r) <= layers]
        if not possible:
            raise self._misfit(f"reads the taps {sorted(readings[0])}", f"taps 0 to {layers}")
        if len(possible) < len(readings):
            self.warnings.append(
                f"Taps: {list(possible[0])}, as listed, since the model has no tap {layers + 1}."
            )
        return possible

    def _eagle3(self) -> dict[str, Any]:
        keys = self._keys
        slides = keys.get("use_sliding_window") and "sliding_window" in keys
        if "sliding_attention" in keys.get("layer_types", ["sliding_attention"] if slides else []):
            raise CheckpointError(
                f"{self._origin} has a sliding_window, which redraft does not implement for "
                "EAGLE-3. Use another head."
            )
        flags = {flag: keys.get(flag, False) for flag in EAGLE3_FLAGS}
        return {"layers": self._model.decoder.layers, **flags}

    def _dflash(self) -> dict[str, Any]:
        keys, layers, causal = self._keys, [], []
        for index, layer in enumerate(self._model.decoder.layers):
            kinds = keys.get("layer_types")
            slides = keys.get("use_swa") or bool(kinds and kinds[index] == "sliding_attention")
            window = self._needed("sliding_window") if slides else None
            layers.append(replace(layer, attention=replace(layer.full, window=window)))
            usual = slides and not keys.get("sliding_window_non_causal")
            causal.append(keys.get("is_causal", keys.get("causal", usual)))
        return {
            "layers": tuple(layers),
            "block_size": self._needed("block_size"),
            "mask_token": self._needed("mask_token_id"),
            "causal": tuple(causal),
            "sample_from_anchor": keys.get("sample_from_anchor", False),
        }

    def _vocabulary(self, config: DraftHeadConfig) -> Tensor:
        rows = torch.arange(config.draft_vocab_size)
        if "d2t" not in self._files.stored and config.draft_vocab_size == config.vocab_size:
            return rows
        offsets = self._files.read("d2t") if "d2t" in self._files.stored else None
        if offsets is None or offsets.shape != rows.shape or offsets.is_floating_point():
            problem = f"needs the tensor d2t, as {len(rows)} integers (draft_vocab_size)"
        elif 0 <= (tokens := rows + offsets.long()).min() <= tokens.max() < config.vocab_size:
            return tokens
        else:
            problem = f"has a d2t whose offsets lead outside the {config.vocab_size} tokens"
        raise CheckpointError(
            f"{self.source.name} {problem}. Check that config.json belongs to these weights."
        )

    def _needed(self, key: str) -> int:
        if key not in self._keys:
            raise self._invalid(f"needs {key}")
        return self._keys[key]

    def _invalid(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._origin} {problem}. Correct it.")

    def _misfit(self, wants: str, has: str) -> CheckpointError:
        return CheckpointError(
            f"The head {self.source.name} {wants}, but {self._checkpoint.source.name} has {has}. "
            "Use a head that was trained for this model, or train a drafter with `redraft train`."
        )

    def _has_models_embedding(self) -> bool:
        own, models = self._files.read("embed_tokens.weight"), self._checkpoint.embedding_weight()
        return own.shape == models.shape and torch.equal(own, models.to(own.dtype))


def _layout(config: DraftHeadConfig, *, midlayer: bool) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of our parameters, the names and shapes of its parts in the file."""
    with torch.device("meta"):
        head = config.build()
    inner = "layers.0.hidden_norm" if isinstance(config, Eagle3Config) else "hidden_norm"
    layout = layout_of(head, _NAMES | {"hidden_norm": [inner]})
    if not midlayer:
        return layout
    return {
        name: {re.sub(r"^layers\.0", "midlayer", part): shape for part, shape in parts.items()}
        for name, parts in layout.items()
    }


def save_eagle3(head: Eagle3, fields: dict[str, Any], folder: Path, provenance: Provenance) -> None:
    """Write in fp16, in SpecForge's layout. `fields` are the config's sizes and taps."""
    tensors, config = dict[str, Tensor](), head.config
    for name, parts in _layout(config, midlayer=True).items():
        rows = head.get_parameter(name).half().split([shape[0] for shape in parts.values()])
        tensors |= {part: weight.clone() for part, weight in zip(parts, rows, strict=True)}
    tensors["d2t"] = head.vocabulary - torch.arange(config.draft_vocab_size)
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), head.vocabulary)
    save_tensors(tensors, folder / "model.safetensors")
    raw = {"architectures": ["LlamaForCausalLMEagle3"], **fields}
    raw[OWN_FIELDS] = provenance.stored()
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")
