"""A PEFT LoRA adapter, merged into a checkpoint's weights one tensor at a time."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from redraft.checkpoints.hub import ADAPTER_CONFIG, Source
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError
from redraft.jsonfile import read_object

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR_NAME = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB]"
    r"|lora_B\.bias|lora_magnitude_vector(\.weight)?|(base_layer\.)?(weight|bias))"
)
STACKS = ("gate_up_proj", "down_proj")  # of a layer's experts, in transformers' order
STACKED_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+\.experts)(\.base_layer)*\.lora_[AB]\.weight"
)
# The endings of the target_parameters that are implemented: the stacks, and a router's matrix.
_PARAMETERS = (*STACKS, "gate.weight", "router.weight")
# The roles of a tensor that replaces the model's: a saved module's, or a wrapped layer's.
_REPLACING_ROLES = ("whole", "base_layer")

# The keys of adapter_config.json. Any other that is set is refused.
_SCALE_KEYS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # PEFT's other ways to start an adapter also change the base model's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_READ_KEYS = {
    *_SCALE_KEYS,
    *_ALLOWED_VALUES,
    "use_dora",
    "target_parameters",
    "base_model_name_or_path",
    "revision",
    "peft_version",
}
# The tensors show what these did, or they matter only in training.
_IGNORED_KEYS = {
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "modules_to_save",
    "lora_bias",
    "fan_in_fan_out",
    "ensure_weight_tying",
    "lora_dropout",
    "inference_mode",
    "auto_mapping",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
}
_FINGERPRINT_VALUES = 4096  # taken from each tensor
_MERGE = "Merge it with PEFT's merge_and_unload(), and build from the result."


class Lora:
    """An adapter's folder. Making one checks its config, and does not yet read its tensors."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._path = source.folder / ADAPTER_CONFIG
        remedy = "Give a folder that PEFT's save_pretrained wrote."
        self._config = read_object(self._path, CheckpointError, remedy)
        for key, allowed in _ALLOWED_VALUES.items():
            if self._config.get(key) not in allowed:
                raise self._unsupported(key)
        for key, value in self._config.items():
            if value and key not in _READ_KEYS and key not in _IGNORED_KEYS:
                raise self._unsupported(key)
        self._parameters = self._config.get("target_parameters") or []
        is_list = isinstance(self._parameters, list)
        if not is_list or not all(str(name).endswith(_PARAMETERS) for name in self._parameters):
            raise self._unsupported("target_parameters")

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the model that it was trained on."""
        name = self._config.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise CheckpointError(
                f"{self._path} names no base model. Give the model, and this adapter as --lora."
            )
        revision = self._config.get("revision")
        if not isinstance(revision, str) or not revision:
            return name, None
        return name, revision

    @property
    def is_dora(self) -> bool:
        return bool(self._config.get("use_dora"))

    @property
    def peft_version(self) -> tuple[int, ...]:
        """The major and minor release that saved it. Those before 0.18 do not say, and give ()."""
        numbers = re.findall("[0-9]{1,9}", str(self._config.get("peft_version")))
        return tuple(map(int, numbers[:2]))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    @cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self.source, entry_points=ADAPTER_FILES)

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of the settings that scale the adapter, and of a sample of each of its tensors."""
        settings = [self._config.get(key) or None for key in _SCALE_KEYS]
        digest = hashlib.sha256(repr(settings).encode())
        for name in sorted(self.files.stored):
            values = self.files.read(name).flatten()
            stride = math.ceil(len(values) / _FINGERPRINT_VALUES)
            digest.update(values[::stride].float().numpy().tobytes())
        return digest.digest()

    def updates(self, plain_name: Callable[[str], str | None]) -> dict[str, "WeightUpdate"]:
        """Group the adapter's tensors by the model's tensor that they change.

        `plain_name` gives the name by which the checkpoint knows a tensor, or None to leave it out.
        The tensors for stacks of experts are left to `lora_experts`.
        """
        updates: dict[str, WeightUpdate] = {}
        for name in self.files.stored:
            if STACKED_TENSOR.fullmatch(name):
                continue
            match = _TENSOR_NAME.fullmatch(name)
            if match is None:
                raise self.mismatch(f"holds {name}, which is no part of a plain LoRA")
            module = match["module"]
            part = match["part"]
            kind = "bias" if part.endswith("bias") else "weight"
            target = plain_name(f"{module}.{kind}")
            if target is None:
                continue
            role = "whole" if part == kind else part.removesuffix(f".{kind}")
            update = updates.setdefault(target, WeightUpdate(self, module))
            update.tensor_names[role] = name
        return updates

    def scale(self, module: str, rank: int) -> float:
        """Return the factor on B @ A in `module`, whose tensors have this `rank`."""
        if self.targets_parameter(f"{module}.weight"):  # the patterns then see that name
            module += ".weight"
        try:
            stated_rank = self._setting(module, key="r", pattern_key="rank_pattern")
            alpha = self._setting(module, key="lora_alpha", pattern_key="alpha_pattern")
            scale = float(alpha) / (rank**0.5 if self._config.get("use_rslora") else rank)
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as cause:
            raise CheckpointError(
                f"{self._path} needs numbers for r and lora_alpha, and regular expressions in "
                f"their patterns ({cause}). Correct it."
            ) from cause
        if stated_rank != rank:
            raise self.mismatch(f"has rank {rank} in {module}, where its config says {stated_rank}")
        return scale

    def mismatch(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.source.name} {fault}. Check that it is whole, and was made for "
            f"this model. If so: {_MERGE}"
        )

    def _unsupported(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} sets {key} to {self._config.get(key)!r}, which redraft does not "
            f"implement. It applies LoRA adapters of causal language models. {_MERGE}"
        )

    def _setting(self, module: str, *, key: str, pattern_key: str) -> Any:
        """Return one module's setting. As in PEFT, the first pattern that ends its name decides."""
        default = self._config[key]
        patterns = self._config.get(pattern_key) or {}
        for pattern, value in patterns.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default


class WeightUpdate:
    """What an adapter does to one tensor. A matrix is [out, in] here, however it is stored."""

    def __init__(self, lora: Lora, module: str) -> None:
        self._lora = lora
        self._module = module
        self.tensor_names: dict[str, str] = {}  # the adapter's tensors by role, such as "lora_A"

    def check(self, shape: tuple[int, ...] | None, *, transposed: bool) -> None:
        """Require the adapter's tensors to suit the model's. `shape` is None if it has none."""
        if shape is None:
            first_name = min(self.tensor_names.values())
            raise self._lora.mismatch(f"holds {first_name}, which the model lacks")
        stored = self._lora.files.stored
        actual = {role: stored[name].shape for role, name in self.tensor_names.items()}
        expected = self._expected_shapes(actual, shape, transposed=transposed)
        for role in sorted(actual.keys() | expected.keys()):
            if actual.get(role) != expected.get(role):
                raise self._lora.mismatch(
                    f"has {_describe(actual.get(role))} for {role} of {self._module}, "
                    f"where the model calls for {_describe(expected.get(role))}"
                )

    def _expected_shapes(
        self, actual: dict[str, tuple[int, ...]], shape: tuple[int, ...], *, transposed: bool
    ) -> dict[str, tuple[int, ...]]:
        """Return the shapes, by role, of a complete update of the kind that `actual` suggests."""
        stored_shape = shape[::-1] if transposed else shape
        expected = {role: stored_shape for role in _REPLACING_ROLES if role in actual}
        if len(shape) == 1:
            if "lora_B" in actual:  # its bias
                expected["lora_B"] = shape
            return expected
        if actual.keys() == expected.keys():  # the matrix is only replaced
            return expected

        is_embedding = "lora_embedding_A" in actual
        prefix = "lora_embedding" if is_embedding else "lora"
        outputs, inputs = shape[::-1] if is_embedding else shape
        shape_of_a = actual.get(f"{prefix}_A")
        rank = max(shape_of_a[0], 1) if shape_of_a else 1
        expected[f"{prefix}_A"] = (rank, inputs)
        expected[f"{prefix}_B"] = (outputs, rank)
        if self._lora.is_dora:
            if is_embedding:
                raise self._lora.mismatch(f"uses DoRA on the embeddings, in {self._module}")
            expected["lora_magnitude_vector"] = (outputs,)
        return expected

    def apply_to(self, weight: Tensor, *, transposed: bool) -> Tensor:
        """Return the merged tensor in fp32, since 16 bits would round a small update away.

        `transposed` says that the checkpoint stores the weight as [in, out], as GPT-2 does.
        """
        files = self._lora.files
        tensors = {role: files.read(name).float() for role, name in self.tensor_names.items()}
        for role in _REPLACING_ROLES:
            if role in tensors:
                weight = tensors[role].t() if transposed else tensors[role]
        weight = weight.float()
        if weight.dim() == 1 and "lora_B" in tensors:
            return weight + self._bias_scale() * tensors["lora_B"]
        if "lora_A" in tensors:
            weight = weight + self._delta(tensors["lora_A"], tensors["lora_B"])
        if "lora_embedding_A" in tensors:
            delta = self._delta(tensors["lora_embedding_A"], tensors["lora_embedding_B"])
            weight = weight + delta.t()
        if "lora_magnitude_vector" in tensors:  # DoRA sets the length of each row
            weight = weight * (tensors["lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
        return weight.contiguous()

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        return self._lora.scale(self._module, rank=len(a)) * (b @ a)

    def _bias_scale(self) -> float:
        """lora_B's bias is scaled like its matrix, whose shape gives the rank."""
        matrix_name = self.tensor_names["lora_B"].removesuffix("bias") + "weight"
        stored = self._lora.files.stored
        if matrix_name not in stored:
            raise self._lora.mismatch(f"lacks {matrix_name}")
        return self._lora.scale(self._module, rank=stored[matrix_name].shape[1])


def _describe(shape: tuple[int, ...] | None) -> str:
    return "no such tensor" if shape is None else str(list(shape))
