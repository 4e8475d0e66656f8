"""A ReDrafter on disk: Apple's checkpoint format, and our compact form of it.

The compact form stores a `vocabulary` in place of the head. Its head is those rows of the model's.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint, read_config
from redraft.checkpoints.drafters.provenance import OWN_FIELDS, Provenance
from redraft.checkpoints.hub import Source
from redraft.checkpoints.tensor_files import TensorFiles, save_tensors
from redraft.errors import CheckpointError
from redraft.models.drafters.redrafter import ReDrafter, ReDrafterConfig

MODEL_TYPE = "recurrent_drafting_drafter"
BUNDLED = Path(__file__).parents[2] / "bundled"


class StoredDrafter:
    def __init__(self, source: Source) -> None:
        self.source = source
        raw = read_config(source)
        origin = source.folder / "config.json"
        if raw.get("model_type") != MODEL_TYPE:
            raise CheckpointError(
                f"{origin} has model_type {raw.get('model_type')!r}, so it is not a ReDrafter "
                f"({MODEL_TYPE}). Train one with `redraft train`, or use --drafter none."
            )

        def size(fields: Any, name: str, low: int = 1, default: int | None = None) -> int:
            value = fields.get(name, default) if isinstance(fields, dict) else None
            if type(value) is not int or value < low:
                raise CheckpointError(f"{origin} needs {name} as an integer of at least {low}.")
            return value

        self.provenance, own = Provenance.read(raw, origin), raw.get(OWN_FIELDS, {})
        self._compact = "draft_vocab_size" in own
        vocab_size = size(raw, "vocab_size")
        self.config = ReDrafterConfig(
            vocab_size=vocab_size,
            hidden_size=size(raw, "hidden_size"),
            exit_dim=size(raw, "exit_dim"),
            blocks=size(raw, "num_draft_layers", low=0),
            rnn=bool(raw.get("rnn", False)),
            draft_vocab_size=size(own, "draft_vocab_size", default=vocab_size),
        )

    def check_fits(self, checkpoint: Checkpoint) -> None:
        for field, meaning in (("hidden_size", "hidden size"), ("vocab_size", "vocabulary")):
            made_for, has = getattr(self.config, field), getattr(checkpoint.config.decoder, field)
            if made_for != has:
                raise CheckpointError(
                    f"The drafter {self.source.name} was made for a {meaning} of {made_for} "
                    f"({field}), but {checkpoint.source.name} has {has}. "
                    "Train one for this model with `redraft train`."
                )

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The ReDrafter's state dict, checked strictly against the config."""
        with torch.device("meta"):
            shapes = {name: p.shape for name, p in ReDrafter(self.config).named_parameters()}
        if self._compact:
            del shapes["head.weight"]
        files = TensorFiles(self.source)
        expected = {_apple_name(name, self.config): tuple(shape) for name, shape in shapes.items()}
        files.check(expected, ignored=("vocabulary",) if self._compact else ())
        weights = {name: files.read(_apple_name(name, self.config)) for name in shapes}
        if not self._compact:
            return weights | {"vocabulary": torch.arange(self.config.vocab_size)}
        vocabulary = files.read("vocabulary").long() if "vocabulary" in files.stored else None
        if (
            vocabulary is None
            or not vocabulary.shape == vocabulary.unique().shape == (self.config.draft_vocab_size,)
            or not 0 <= vocabulary.min() <= vocabulary.max() < self.config.vocab_size
            or self.config.exit_dim != self.config.hidden_size
        ):
            raise CheckpointError(
                f"The vocabulary tensor in {self.source.name} does not fit its config.json. "
                "Copy or train the drafter again."
            )
        head = checkpoint.head_weight()[vocabulary]
        return weights | {"vocabulary": vocabulary, "head.weight": head}


def bundled_for(checkpoint: Checkpoint) -> list[StoredDrafter]:
    """The bundled drafters whose sizes fit the model."""
    configs, shape = sorted(BUNDLED.glob("*/config.json")), checkpoint.config.decoder
    drafters = (StoredDrafter(Source("bundled", config.parent, None)) for config in configs)
    sizes = (shape.hidden_size, shape.vocab_size)
    return [d for d in drafters if (d.config.hidden_size, d.config.vocab_size) == sizes]


def save_drafter(
    drafter: ReDrafter, folder: Path, provenance: Provenance, *, compact: bool = False
) -> None:
    """Write in fp16. In Apple's format, tokens outside the drafter's vocabulary get zero rows."""
    config, weights = drafter.config, drafter.state_dict()
    vocabulary, head = weights.pop("vocabulary"), weights.pop("head.weight")
    own = provenance.stored()
    if not compact:
        full = head.new_zeros(config.vocab_size, config.exit_dim)
        weights["head.weight"] = full.index_copy(0, vocabulary, head)
    tensors = {
        _apple_name(name, config): w.half().cpu().contiguous() for name, w in weights.items()
    }
    if compact:
        tensors["vocabulary"], own["draft_vocab_size"] = vocabulary.int().cpu(), len(vocabulary)
    fields = {
        "model_type": MODEL_TYPE,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "exit_dim": config.exit_dim,
        "num_draft_layers": config.blocks,
        "rnn": config.rnn,
        OWN_FIELDS: own,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def _apple_name(name: str, config: ReDrafterConfig) -> str:
    match name.split("."):
        case ["blocks", index, kind]:
            return f"lm_head.{index}.linear.{kind}"
        case ["head", kind]:
            return f"lm_head.{config.blocks}.{kind}"
    return name
