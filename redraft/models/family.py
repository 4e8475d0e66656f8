"""What a model family tells the rest of redraft."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from redraft.models.decoder import DecoderConfig

LAYER_TYPES = ("full_attention", "sliding_attention")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# From transformers' name of an activation to redraft's.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Family:
    # Turns the config, as transformers parses it, into the layers' specs. It may raise Unsupported.
    decoder: Callable[[Any], DecoderConfig]
    # For each of our modules, the checkpoint's modules that it is made from. {} stands for the
    # layer's index, and {e} for each expert's in turn. A bare parameter is listed as a module is.
    names: Mapping[str, Sequence[str]]
    # Keys of config.json that `decoder` honours, and that other families refuse.
    implements: Collection[str] = ()
    sizes: Collection[str] = _SIZES  # keys that config.json must have
    architectures: Collection[str] = ()  # if not just <model_type>ForCausalLM
    unused: tuple[str, ...] = ()  # the endings of stored tensors that are not weights
    # Maps other spellings of parts of a tensor's name to the spellings in `names`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    overflows_fp16: bool = False
    has_mtp_head: bool = False  # its checkpoints may hold a drafter, as the tensors mtp.*
    transposed: bool = False  # the layers' matrices are stored as [in, out]
    interleaved_experts: bool = False  # stacked as [E, in, out], with gate and up columns in turn
    # Puts the rows of one of our parameters, given by name, in our order.
    reorder: Callable[[str, Tensor, DecoderConfig], Tensor] | None = None
    # Whether a stored tensor, given by its name in a text-only model, is to be passed over.
    leaves_out: Callable[[str, DecoderConfig], bool] | None = None


class Unsupported(Exception):
    """A config has a setting that redraft cannot honour. The catcher adds the file's name."""

    def __init__(self, key: str, value: object, hint: str = "Use a checkpoint without it."):
        super().__init__(f"sets {key} to {value!r}, which redraft does not implement. {hint}")


def require(config: Any, **values: object) -> None:
    """Refuse any other value of these fields. One that is absent or None counts as False."""
    for key, required in values.items():
        value = getattr(config, key, None)
        if (value or False) != required:
            raise Unsupported(key, value)


def activation(config: Any, key: str) -> str:
    """redraft's name for the activation that the field `key` names."""
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise Unsupported(key, name, f"It implements {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def positive(config: Any, key: str) -> Any:
    """The value of the field `key`, which must be above zero or None."""
    value = getattr(config, key)
    if value is not None and not value > 0:
        raise Unsupported(key, value, "It must be above zero.")
    return value


def head_sizes(config: Any) -> dict[str, int]:
    """For a config with `per_layer_config`: the head size of each of LAYER_TYPES that it has."""
    sizes: dict[str, int] = {}
    for index, layer_type in enumerate(config.layer_types):
        size = config.per_layer_config[index].head_dim
        if size < 2 or size % 2:
            raise Unsupported("head_dim or global_head_dim", size, "It must be even.")
        if sizes.setdefault(layer_type, size) != size:
            hint = "Layers of one type must have one head_dim."
            raise Unsupported("per_layer_config", {index: {"head_dim": size}}, hint)
    return {layer_type: sizes[layer_type] for layer_type in LAYER_TYPES if layer_type in sizes}


def even_head_size(config: Any) -> int:
    """The head size of a family whose attention heads share the hidden size evenly."""
    heads = config.num_attention_heads
    if config.hidden_size % heads:
        raise Unsupported("the number of heads", heads, "It must divide the hidden size.")
    return config.hidden_size // heads
