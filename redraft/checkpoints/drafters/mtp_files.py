"""The MTP head that lies in a Qwen3.5 checkpoint, under the names `mtp.*`."""

import re
from functools import cached_property

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint, Layout, layout_of
from redraft.errors import CheckpointError
from redraft.models.drafters.mtp import MtpConfig
from redraft.models.layers import AttentionSpec

# Some fine-tunes move the head under their text model's prefix.
_HEAD_TENSOR = re.compile(r"(?:model\.|language_model\.)*(mtp\..+)")
# Our modules around the layer, and the checkpoint's. The layer's own are named as the model's are.
_NAMES = {
    "embedding_norm": ["mtp.pre_fc_norm_embedding"],
    "hidden_norm": ["mtp.pre_fc_norm_hidden"],
    "fc": ["mtp.fc"],
    "norm": ["mtp.norm"],
}
_LAYER_COUNT = "mtp_num_hidden_layers"
# Keys of config.json, each with the only value that is implemented and published.
_FIXED_VALUES = {_LAYER_COUNT: 1, "mtp_use_dedicated_embeddings": False}


def may_have_mtp_head(model: Checkpoint) -> bool:
    """Whether its config allows for a head. Only its weight files tell whether it has one."""
    return model.config.family.has_mtp_head and model.config.fields.get(_LAYER_COUNT) != 0


class StoredMtpHead(Checkpoint):
    """A view of a checkpoint that has the head's tensors, and none of the model's.

    They are checked and read as a model's are: with experts stacked or apart, and quantized or not.
    """

    def __init__(self, model: Checkpoint) -> None:
        super().__init__(model.source)
        self._is_stored_tied = False  # the head has no embedding and no LM head

    def plain_name(self, name: str) -> str | None:
        match = _HEAD_TENSOR.fullmatch(name)
        return match[1] if match else None

    @cached_property
    def layout(self) -> Layout:
        names = dict(_NAMES)
        for ours, theirs in self.config.family.names.items():
            if ours.startswith("layers.{}."):
                renamed = [name.replace("model.layers.{}", "mtp.layers.0") for name in theirs]
                names[ours.removeprefix("layers.{}.")] = renamed
        with torch.device("meta"):
            return layout_of(self.head_config(positions=1).build(), names)

    def check(self) -> None:
        """Raise CheckpointError unless the files hold a whole head, of the kind that we run."""
        if not self._unchecked_files.stored:
            raise CheckpointError(
                f"The files of {self.source.name} have no MTP head (tensors named mtp.*). "
                "Fine-tunes and quantized copies often leave it out."
            )
        for key, implemented in _FIXED_VALUES.items():
            value = self.config.fields.get(key)
            if value not in (None, implemented):
                raise CheckpointError(
                    f"{self.source.folder / 'config.json'} sets {key} to {value!r}, which redraft "
                    "does not implement."
                )
        _ = self.files
        for matrix in self.quantized.values():
            matrix.codes()  # which checks the shapes of its tensors

    def head_config(self, positions: int) -> MtpConfig:
        """Its layer is like the last of the model's that is not recurrent."""
        model = self.config.decoder
        full = [layer for layer in model.layers if isinstance(layer.attention, AttentionSpec)]
        return MtpConfig(
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            layer=full[-1],
            norm=model.norm,
            rotary_size=model.rotary_size,
            positions=positions,
        )

    def weights(self, config: MtpConfig, max_seq_len: int) -> dict[str, Tensor]:
        """Return the head's state dict. Quantized matrices are expanded."""
        weights = {
            name: torch.cat([self.read(part) for part in parts])
            for name, parts in self.layout.items()
        }
        self.files.forget()
        cos, sin = self.config.rotary_tables(config.positions, max_seq_len)
        vocabulary = torch.arange(config.vocab_size)
        return weights | {"vocabulary": vocabulary, "rotary_cos": cos, "rotary_sin": sin}
