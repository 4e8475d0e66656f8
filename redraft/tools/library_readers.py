"""Letting the library that wrote an adapter or a quantized checkpoint read it for the reference.

If the reference shared redraft's reader with the engine, a fault in that reader would pass.
"""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor, nn

from redraft.backends import installed
from redraft.checkpoints.checkpoint import Checkpoint, read_config
from redraft.checkpoints.quantized_config import NVFP4_BLOCK, find_settings
from redraft.checkpoints.quantized_files import ACTIVATION_SCALES, QuantizedMatrix
from redraft.jsonfile import clean_view
from redraft.quiet import quiet_libraries

T = TypeVar("T")
# Gives the weight [out, in] in fp32.
Dequantizer = Callable[[Checkpoint, QuantizedMatrix], Tensor]

ADAPTER = "the adapter"
CODES = "the quantized weights"


class Library(NamedTuple):
    title: str
    module: str  # that must be installed
    package: str  # which installs it


PEFT = Library("PEFT", "peft", "peft")
_TRANSFORMERS = Library("transformers", "accelerate", "accelerate")
# By the method of quantization. GPTQ's and AWQ's libraries are not used.
LIBRARIES = {
    "compressed-tensors": Library("compressed-tensors", "compressed_tensors", "compressed-tensors"),
    "modelopt": Library("ModelOpt", "modelopt", "nvidia-modelopt"),
    "fp8": _TRANSFORMERS,
    "mxfp4": _TRANSFORMERS,
}
# The methods that transformers itself expands, each with the name of its class of settings.
TRANSFORMERS_SETTINGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


class LibraryReaders:
    """Gives each library its chance to read, and keeps a note for the user of who read what."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self.notes: dict[str, str] = {}  # by what was read

    def attempt(self, subject: str, library: Library | None, read: Callable[[], T]) -> T | None:
        """Return what `read` gives, or None if redraft's own reader must do instead."""
        if not self._enabled:
            return None
        shared = f"The reference shares redraft's reading of {subject}, which is thus not checked."
        if library is None:
            self.notes[subject] = shared
            return None
        if not installed(library.module):
            self.notes[subject] = f"{shared} To check it, run pip install {library.package}"
            return None
        try:
            with quiet_libraries():
                result = read()
        except MemoryError:
            raise
        except Exception as cause:  # one release often cannot read what another wrote
            reason = str(cause).strip().partition("\n")[0]
            self.notes[subject] = f"{shared} {library.title} cannot read {subject}: {reason}"
            return None
        self.notes[subject] = f"{library.title} read {subject} for the reference."
        return result


def merged_by_peft(model: Any, checkpoint: Checkpoint) -> Any:
    """Return `model` with the adapter merged into it. After a failure `model` is of no use."""
    import peft

    assert checkpoint.lora is not None
    with clean_view(checkpoint.lora.source.folder) as folder:
        config = peft.LoraConfig.from_pretrained(str(folder))
        config.lora_dropout = 0.0  # it is for training, and PEFT refuses it on a stack of experts
        tuned = peft.PeftModel(model, config)
        # PEFT only warns of a tensor that it has no place for, or finds no value for.
        outcome = tuned.load_adapter(str(folder), "default", torch_device="cpu")
    _require_all_loaded([*outcome.unexpected_keys, *outcome.missing_keys])
    lm_head = model.get_output_embeddings()
    lm_head = getattr(lm_head, "base_layer", lm_head)
    if isinstance(lm_head, nn.Linear) and not checkpoint.config.decoder.tied_head:
        # Or a merge into one of two tied tables would change the other.
        lm_head.weight = nn.Parameter(lm_head.weight.clone())
    return tuned.merge_and_unload().eval()


def expanded_by_transformers(
    loader: Any, folder: Path, method: str, config: Any, options: dict[str, Any]
) -> Any:
    settings = getattr(transformers, TRANSFORMERS_SETTINGS[method])(dequantize=True)
    model, outcome = loader.from_pretrained(
        folder,
        config=deepcopy(config),
        quantization_config=settings,
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )
    unread = [name for name in outcome["unexpected_keys"] if not name.endswith(ACTIVATION_SCALES)]
    _require_all_loaded([*unread, *outcome["missing_keys"]])
    return model.to(options["dtype"])


def _require_all_loaded(odd_names: list[str]) -> None:
    if odd_names:
        raise LookupError(f"it does not load {min(odd_names)}.")


def dequantizer(checkpoint: Checkpoint, method: str) -> Dequantizer:
    """Return a function that has the method's own library expand one matrix."""
    return _by_modelopt if method == "modelopt" else _CompressedTensors(checkpoint)


class _CompressedTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from compressed_tensors import QuantizationConfig

        settings = find_settings(read_config(checkpoint.source))
        config = QuantizationConfig(config_groups=settings["config_groups"])
        self._format = settings["format"]
        groups: Any = config.config_groups.values()
        self._schemes = {target: scheme for scheme in groups for target in scheme.targets}

    def __call__(self, checkpoint: Checkpoint, matrix: QuantizedMatrix) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.utils.match import match_targets

        name = checkpoint.files.stored[matrix.names["weight_scale"]].key.rpartition(".")[0]
        targets = match_targets(name, nn.Linear(1, 1, device="meta"), self._schemes)
        if not targets:
            raise LookupError(f"its config has no scheme for {name}.")
        scheme = self._schemes[targets[0]]
        compressor: Any = BaseCompressor.get_value_from_registry(scheme.format or self._format)
        tensors = _tensors(checkpoint, matrix)
        # Its later releases would pass over a weight_g_idx in silence.
        unread = tensors.keys() - {*compressor.compression_param_names(scheme)}
        _require_all_loaded([f"{name}.{part}" for part in unread])
        tensors["weight_scale"] = tensors["weight_scale"].float()  # the product gets this dtype
        return compressor.decompress(tensors, scheme)["weight"]


def _by_modelopt(checkpoint: Checkpoint, matrix: QuantizedMatrix) -> Tensor:
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    tensors = _tensors(checkpoint, matrix)
    codes = tensors["weight"]
    scales = tensors["weight_scale"]
    if "weight_scale_2" in tensors:
        shape = torch.Size([len(codes), 2 * codes.shape[1]])
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scales, double_scale=tensors["weight_scale_2"], block_sizes={-1: NVFP4_BLOCK}
        )
    block_sizes = None
    if scales.dim() > 1:
        assert checkpoint.config.quantization is not None
        ((rows, columns),) = checkpoint.config.quantization.blocks
        block_sizes = {-2: rows, -1: columns}
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    quantized = FP8QTensor(codes.shape, torch.float32, codes)
    return quantized.dequantize(scale=scales, block_sizes=block_sizes)


def _tensors(checkpoint: Checkpoint, matrix: QuantizedMatrix) -> dict[str, Tensor]:
    return {part: checkpoint.files.read(name) for part, name in matrix.names.items()}
