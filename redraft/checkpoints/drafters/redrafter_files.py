"""A ReDrafter on disk: Apple's checkpoint format, and our compact form of it.

The compact form stores no LM head. It stores a `vocabulary`, and uses those rows of the model's.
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
    """A ReDrafter's folder. Making one checks its config, and does not yet read its weights."""

    def __init__(self, source: Source) -> None:
        self.source = source
        raw = read_config(source)
        origin = source.folder / "config.json"
        if raw.get("model_type") != MODEL_TYPE:
            raise CheckpointError(
                f"{origin} has model_type {raw.get('model_type')!r}, so it is not a ReDrafter "
                f"({MODEL_TYPE}). Train one with `redraft train`, or use --drafter none."
            )

        def read_size(section: Any, name: str, low: int = 1, default: int | None = None) -> int:
            value = section.get(name, default)
            if type(value) is not int or value < low:
                raise CheckpointError(f"{origin} needs {name} as an integer of at least {low}.")
            return value

        self.provenance = Provenance.read(raw, origin)
        redraft_section = raw.get(OWN_FIELDS, {})
        self._is_compact = "draft_vocab_size" in redraft_section
        vocab_size = read_size(raw, "vocab_size")
        self.config = ReDrafterConfig(
            vocab_size=vocab_size,
            hidden_size=read_size(raw, "hidden_size"),
            exit_dim=read_size(raw, "exit_dim"),
            blocks=read_size(raw, "num_draft_layers", low=0),
            rnn=bool(raw.get("rnn", False)),
            draft_vocab_size=read_size(redraft_section, "draft_vocab_size", default=vocab_size),
        )

    def check_fits(self, checkpoint: Checkpoint) -> None:
        for field, meaning in (("hidden_size", "hidden size"), ("vocab_size", "vocabulary")):
            drafter_size = getattr(self.config, field)
            model_size = getattr(checkpoint.config.decoder, field)
            if drafter_size != model_size:
                raise CheckpointError(
                    f"The drafter {self.source.name} was made for a {meaning} of {drafter_size} "
                    f"({field}), but {checkpoint.source.name} has {model_size}. "
                    "Train one for this model with `redraft train`."
                )

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Return the ReDrafter's state dict, checked strictly against the config."""
        with torch.device("meta"):
            drafter = ReDrafter(self.config)
        shapes = {name: tuple(weight.shape) for name, weight in drafter.named_parameters()}
        if self._is_compact:
            del shapes["head.weight"]
        files = TensorFiles(self.source)
        expected = {_apple_name(name, self.config): shape for name, shape in shapes.items()}
        files.check(expected, ignored=("vocabulary",) if self._is_compact else ())

        weights = {name: files.read(_apple_name(name, self.config)) for name in shapes}
        if self._is_compact:
            weights["vocabulary"] = self._read_vocabulary(files)
            weights["head.weight"] = checkpoint.lm_head_weight()[weights["vocabulary"]]
        else:
            weights["vocabulary"] = torch.arange(self.config.vocab_size)
        return weights

    def _read_vocabulary(self, files: TensorFiles) -> Tensor:
        """Return the distinct tokens that a compact drafter can propose."""
        config = self.config
        can_use_models_rows = config.exit_dim == config.hidden_size
        if can_use_models_rows and "vocabulary" in files.stored:
            tokens = files.read("vocabulary").long()
            is_complete = tokens.shape == tokens.unique().shape == (config.draft_vocab_size,)
            if is_complete and tokens.min() >= 0 and tokens.max() < config.vocab_size:
                return tokens
        raise CheckpointError(
            f"The vocabulary tensor in {self.source.name} does not fit its config.json. "
            "Copy or train the drafter again."
        )


def bundled_for(checkpoint: Checkpoint) -> list[StoredDrafter]:
    """Return the bundled drafters whose sizes fit the model."""
    model = checkpoint.config.decoder
    fitting = []
    for path in sorted(BUNDLED.glob("*/config.json")):
        drafter = StoredDrafter(Source("bundled", path.parent, None))
        config = drafter.config
        if config.hidden_size == model.hidden_size and config.vocab_size == model.vocab_size:
            fitting.append(drafter)
    return fitting


def save_drafter(
    drafter: ReDrafter, folder: Path, provenance: Provenance, *, compact: bool = False
) -> None:
    """Write it in fp16. In Apple's format, tokens outside its vocabulary get rows of zeros."""
    config = drafter.config
    weights = drafter.state_dict()
    vocabulary = weights.pop("vocabulary")
    lm_head = weights.pop("head.weight")
    if not compact:
        all_rows = lm_head.new_zeros(config.vocab_size, config.exit_dim)
        weights["head.weight"] = all_rows.index_copy(0, vocabulary, lm_head)
    tensors = {
        _apple_name(name, config): weight.half().cpu().contiguous()
        for name, weight in weights.items()
    }
    redraft_section = provenance.stored()
    if compact:
        tensors["vocabulary"] = vocabulary.int().cpu()
        redraft_section["draft_vocab_size"] = len(vocabulary)
    fields = {
        "model_type": MODEL_TYPE,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "exit_dim": config.exit_dim,
        "num_draft_layers": config.blocks,
        "rnn": config.rnn,
        OWN_FIELDS: redraft_section,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def _apple_name(name: str, config: ReDrafterConfig) -> str:
    """Return the name that one of our parameters has in Apple's files."""
    match name.split("."):
        case ["blocks", index, kind]:
            return f"lm_head.{index}.linear.{kind}"
        case ["head", kind]:
            return f"lm_head.{config.blocks}.{kind}"
    return name
