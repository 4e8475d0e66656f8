"""Gemma 4's assistant as it is published: its config and its tensors' names."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint, layout_of, read_config
from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.hub import Source
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError
from redraft.models.decoder import DecoderConfig
from redraft.models.drafters.assistant import AssistantConfig
from redraft.models.families import gemma4
from redraft.models.layers import AttentionSpec

# From an assistant's model_type to that of its text_config.
_TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_NAMES = {
    **gemma4.NAMES,
    "pre_projection": ["pre_projection"],
    "post_projection": ["post_projection"],
    "head.centroids": ["masked_embedding.centroids"],
    "head.rows": ["lm_head"],
}
_ORDERING = "masked_embedding.token_ordering"
_LM_HEAD = "lm_head.weight"
_TIED_LM_HEAD = "model.embed_tokens.weight"  # it embeds nothing, since the model's table does that


def is_assistant(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") in list(_TEXT_TYPES)


class StoredAssistant:
    """An assistant's folder. Making one checks its config, and does not yet fetch its weights."""

    def __init__(self, source: Source, checkpoint: Checkpoint) -> None:
        """`checkpoint` is the model that it will draft for."""
        self._source = source
        self._checkpoint = checkpoint
        self._origin = str(source.folder / "config.json")
        self._raw = read_config(source)
        self._layers_config = self._parse_layers()
        self.warnings = self._layers_config.warnings
        self._is_tied = self._flag("tie_word_embeddings", default=True)
        self._check_fits()

    def config(self, positions: int) -> AssistantConfig:
        own = self._layers_config.decoder
        layers = tuple(replace(layer, attention=self._sharing(layer.full)) for layer in own.layers)
        config = AssistantConfig(
            decoder=replace(own, layers=layers),
            model_hidden_size=self._checkpoint.config.decoder.hidden_size,
            positions=positions,
        )
        if not self._flag("use_ordered_embeddings", default=False):
            return config
        clusters = self._count("num_centroids", default=2048)
        active_clusters = self._count("centroid_intermediate_top_k", default=32)
        if own.vocab_size % clusters:
            raise self._invalid("needs a num_centroids that divides vocab_size")
        if active_clusters > clusters:
            raise self._invalid("needs a centroid_intermediate_top_k of at most num_centroids")
        return replace(config, clusters=clusters, active_clusters=active_clusters)

    def weights(self, config: AssistantConfig, max_seq_len: int) -> dict[str, Tensor]:
        """Return the assistant's state dict, checked strictly against the config."""
        files = TensorFiles(self._source)
        own = config.decoder
        with torch.device("meta"):
            layout = layout_of(config.build(), _NAMES)
        del layout["head.rows.weight" if config.clusters else "head.weight"]
        lm_head = _TIED_LM_HEAD if self._is_tied and _TIED_LM_HEAD in files.stored else _LM_HEAD
        expected = {name: shape for parts in layout.values() for name, shape in parts.items()}
        expected[lm_head] = (own.vocab_size, own.hidden_size)
        files.check(expected, ignored=(_LM_HEAD, _TIED_LM_HEAD), others=[_ORDERING])

        weights = {
            name: torch.cat([files.read(part) for part in parts]) for name, parts in layout.items()
        }
        if config.clusters:
            tokens = self._token_ordering(files, own.vocab_size).view(config.clusters, -1)
            weights["head.tokens"] = tokens
            weights["head.rows.weight"] = files.read(lm_head)[tokens].flatten(1)
        else:
            weights["head.weight"] = files.read(lm_head)
        weights["vocabulary"] = torch.arange(own.vocab_size)
        cos, sin = self._layers_config.rotary_tables(config.positions, max_seq_len)
        return weights | {"rotary_cos": cos, "rotary_sin": sin}

    def _parse_layers(self) -> ModelConfig:
        """Read text_config as that of a small Gemma 4, whose layers are later made to share."""
        text = self._raw.get("text_config")
        if not isinstance(text, dict):
            raise self._invalid("needs text_config as an object")
        if text.get("num_kv_shared_layers") not in (None, 0, text.get("num_hidden_layers")):
            raise self._invalid("needs every layer in num_kv_shared_layers")
        for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            if text.get(key):
                raise self._invalid(f"sets {key}, which no assistant has")
        own = {
            "model_type": _TEXT_TYPES[self._raw["model_type"]],
            "architectures": None,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        }
        return ModelConfig(text | own, self._origin)

    def _check_fits(self) -> None:
        model = self._checkpoint.config
        if model.family is not gemma4.FAMILY:
            raise self._mismatch("is for Gemma 4", f"the model_type {model.fields['model_type']}")
        hidden_size = self._count("backbone_hidden_size")
        if hidden_size != model.decoder.hidden_size:
            claim = f"is for a hidden size of {hidden_size}"
            raise self._mismatch(claim, str(model.decoder.hidden_size))
        vocab_size = self._layers_config.decoder.vocab_size
        if vocab_size != model.decoder.vocab_size:
            claim = f"is for a vocabulary of {vocab_size}"
            raise self._mismatch(claim, str(model.decoder.vocab_size))

    def _sharing(self, attention: AttentionSpec) -> AttentionSpec:
        """The attention, made to read the model's last cache of its type: windowed, or full."""
        model = self._checkpoint.config.decoder
        layer = _last_cache(model, windowed=attention.window is not None)
        claim = f"reads {'windowed' if attention.window else 'full'} layers of {_heads(attention)}"
        if layer is None:
            raise self._mismatch(claim, "no such layer")
        if model.attentions[layer].cache != attention.cache:
            raise self._mismatch(claim, _heads(model.attentions[layer]))
        return replace(attention, shares_layer=layer)

    def _token_ordering(self, files: TensorFiles, vocab_size: int) -> Tensor:
        """Return the vocabulary in the order of its clusters, [V]."""
        tokens = files.read(_ORDERING) if _ORDERING in files.stored else torch.empty(0)
        if not torch.equal(tokens.flatten().long().sort().values, torch.arange(vocab_size)):
            raise CheckpointError(
                f"{self._source.name} needs the tensor {_ORDERING}, with each of the {vocab_size} "
                "tokens once. Check that config.json belongs to these weights."
            )
        return tokens.flatten().long()

    def _flag(self, key: str, *, default: bool) -> bool:
        value = self._raw.get(key, default)
        if not isinstance(value, bool):
            raise self._invalid(f"needs {key} as true or false")
        return value

    def _count(self, key: str, default: int | None = None) -> int:
        value = self._raw.get(key, default)
        if type(value) is not int or value < 1:
            raise self._invalid(f"needs {key} as a positive integer")
        return value

    def _invalid(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._origin} {problem}. Correct it.")

    def _mismatch(self, claim: str, model_has: str) -> CheckpointError:
        return CheckpointError(
            f"The assistant {self._source.name} {claim}, but {self._checkpoint.source.name} has "
            f"{model_has}. Use the assistant that was published for this model."
        )


def _last_cache(model: DecoderConfig, *, windowed: bool) -> int | None:
    """The index of the model's last layer of this type that has a cache of its own."""
    owners = model.attentions[: len(model.caches)]
    indices = [index for index, spec in enumerate(owners) if (spec.window is not None) == windowed]
    return max(indices, default=None)


def _heads(attention: AttentionSpec) -> str:
    return f"{attention.kv_heads} key-value heads of {attention.head_size}"
