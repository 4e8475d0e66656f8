"""What config.json says of a checkpoint that another tool has quantized."""

from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import CheckpointError
from redraft.jsonfile import read_object
from redraft.models.family import Unsupported

_ORIGINAL = "Build from the original weights, with --quantize int8, int4 or fp8."
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# For each method, the values that its keys may have. None means that the key may be absent.
_ALLOWED: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": (None, "gptq", "gptq_v2"),
        "format": (None, "gptq", "gptq_v2"),
        "pack_dtype": (None, "int32"),
        "is_marlin_format": (None, False),
        "adapter": (None, False),
        "rotation": (None, False),
    },
    "awq": {
        "bits": (None, 4),
        "version": (None, "gemm", "GEMM"),
        "format": (None, "gemm"),
        "backend": (None, "auto", "autoawq"),
    },
    "compressed-tensors": {
        "format": (*_COMPRESSED_FORMATS, "mixed-precision"),
        "transform_config": (None, {}),
    },
    "fp8": {
        "fmt": (None, "e4m3"),
        "scale_fmt": (None, "float", "ue8m0"),
        "weight_scale_semantics": (None,),
    },
    "mxfp4": {},
    "modelopt": {},  # its keys are checked for each layer
}
# The same, for the "weights" of each of compressed-tensors' groups.
_ALLOWED_WEIGHTS = {
    "num_bits": (4, 8),
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block"),
}
NVFP4_BLOCK = 16  # the weights that share a scale
_MODELOPT_FP8_BLOCK = 128  # rows and columns, unless `group_size` says otherwise
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MODELOPT_WEIGHT_ONLY = (None, "W4A16_NVFP4", "FP8_PB_WO")  # None quantizes at most the cache
_MODELOPT_ALGORITHMS = (*_MODELOPT_WEIGHT_ONLY, "NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_MODELOPT_FILE = "hf_quant_config.json"


class Quantization(NamedTuple):
    method: str
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that may share a scale
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point less one
    symmetric: bool = False
    rounds_activations: bool = False  # it was made to run with quantized activations or cache


def read_quantization(raw: dict[str, Any]) -> Quantization | None:
    """Return how the checkpoint with this config.json is quantized, or None if it is not."""
    if raw.get("quantization"):  # MLX's key
        raise Unsupported("quantization", raw["quantization"], _ORIGINAL)
    settings = find_settings(raw)
    if settings is None:
        return None
    return _read_settings(settings)


def read_modelopt_file(folder: Path) -> Quantization | None:
    """Read the file in which ModelOpt's earlier releases say what config.json does not."""
    path = folder / _MODELOPT_FILE
    if not path.exists():
        return None
    content = read_object(path, CheckpointError, "Download the checkpoint again.")
    try:
        return _read_settings(content | {"quant_method": "modelopt"})
    except Unsupported as cause:
        raise CheckpointError(f"{path} {cause}") from None


def _read_settings(settings: Any) -> Quantization:
    method = _method(settings) if isinstance(settings, dict) else None
    if method is None or method not in _ALLOWED:
        hint = f"It reads {', '.join(_ALLOWED)}. {_ORIGINAL}"
        raise Unsupported("quantization_config's quant_method", method, hint)
    _require(settings, _ALLOWED[method])
    try:
        if method == "compressed-tensors":
            return _read_compressed_tensors(settings)
        if method == "fp8":
            return _read_fp8(settings)
        if method == "modelopt":
            return _read_modelopt(settings)
        return _read_grouped(method, settings)
    except (AttributeError, KeyError, TypeError) as cause:
        hint = f"Check its groups and block sizes ({cause})."
        raise Unsupported("quantization_config", method, hint) from None


def _method(settings: dict[str, Any]) -> str:
    method = str(settings.get("quant_method")).lower()
    # Some of ModelOpt's releases leave the key out, and vLLM has names such as modelopt_fp4.
    if method.startswith("modelopt") or (method == "none" and "quant_algo" in settings):
        return "modelopt"
    return method


def find_settings(raw: dict[str, Any]) -> Any:
    """Return the quantization_config, which a multimodal model may keep in its text_config."""
    sections = [raw]
    if isinstance(raw.get("text_config"), dict):
        sections.append(raw["text_config"])
    for section in sections:
        for key in ("quantization_config", "compression_config"):
            if section.get(key):
                return section[key]
    return None


def _read_fp8(settings: dict[str, Any]) -> Quantization:
    block_size = settings.get("weight_block_size")
    blocks = (_block(*block_size),) if block_size else ()
    return Quantization("fp8", blocks, rounds_activations=True)


def _read_modelopt(settings: dict[str, Any]) -> Quantization:
    settings = settings.get("quantization", settings)
    layers = [settings]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = settings["quantized_layers"].values()
    blocks = set()
    rounds_activations = any(map(settings.get, ("kv_cache_scheme", "kv_cache_quant_algo")))
    for layer in layers:
        algorithm = layer.get("quant_algo") and layer["quant_algo"].upper()
        _require({"quant_algo": algorithm}, {"quant_algo": _MODELOPT_ALGORITHMS})
        if algorithm in _MODELOPT_NVFP4:
            _require(layer, {"group_size": (None, NVFP4_BLOCK)})
        if algorithm == "FP8_PB_WO":
            size = layer.get("group_size") or _MODELOPT_FP8_BLOCK
            blocks.add(_block(size, size))
        if algorithm not in _MODELOPT_WEIGHT_ONLY:
            rounds_activations = True
    return Quantization("modelopt", tuple(sorted(blocks)), rounds_activations=rounds_activations)


def _read_grouped(method: str, settings: dict[str, Any]) -> Quantization:
    """Read GPTQ's, AWQ's or MXFP4's settings, in which a run of columns shares a scale."""
    group_size = 32 if method == "mxfp4" else settings.get("group_size", 128)
    is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
    return Quantization(
        method,
        blocks=() if group_size == -1 else (_block(1, group_size),),
        zeros_less_one=method == "gptq" and not is_v2,
        symmetric=bool(settings.get("sym")),
    )


def _read_compressed_tensors(settings: dict[str, Any]) -> Quantization:
    _require(settings.get("sparsity_config") or {}, {"format": (None, "dense")})
    blocks = []
    rounds_activations = bool(settings.get("kv_cache_scheme"))
    for group in settings["config_groups"].values():
        _require(group, {"format": (None, *_COMPRESSED_FORMATS)})
        if group.get("input_activations"):
            rounds_activations = True
        weights = group.get("weights")
        if not weights:
            continue
        defaults = {"type": "int", "strategy": "group"}
        _require(defaults | weights, _ALLOWED_WEIGHTS)
        if weights.get("type") == "float":
            _require(weights, {"num_bits": (8,)})
        if weights.get("block_structure"):
            blocks.append(_block(*weights["block_structure"]))
        elif weights.get("group_size") not in (None, -1):
            blocks.append(_block(1, weights["group_size"]))
    return Quantization("compressed-tensors", tuple(blocks), rounds_activations=rounds_activations)


def _block(rows: int, columns: int) -> tuple[int, int]:
    """Return the two sizes, after checking that they are positive integers."""
    if not all(type(size) is int and size > 0 for size in (rows, columns)):
        raise TypeError(f"{rows!r} by {columns!r} is no size")
    return rows, columns


def _require(settings: dict[str, Any], allowed: dict[str, Any]) -> None:
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise Unsupported(f"quantization_config's {key}", settings.get(key), _ORIGINAL)
