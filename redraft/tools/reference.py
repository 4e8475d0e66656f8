"""The checkpoint that an engine was built from, run by transformers."""

import re
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from redraft.checkpoints.checkpoint import Checkpoint, open_model
from redraft.checkpoints.hub import ADAPTER_CONFIG, find
from redraft.errors import CheckpointError
from redraft.format.manifest import Manifest
from redraft.jsonfile import clean_view
from redraft.models.experts import MATRICES
from redraft.models.quantization import HEAD_FORM, QuantizedLinear
from redraft.models.spec import QuantScheme, from_json
from redraft.plugins.quantized import dequantize, quantize
from redraft.quiet import quiet_libraries
from redraft.step.config import StepConfig
from redraft.step.step import Step

_STACKED = dict(
    zip(MATRICES, ("gate_up_proj", "down_proj"), strict=True)
)  # as transformers has them

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate|up|down)_proj\.(weight|bias)")


def find_checkpoint(manifest: Manifest, model: str | None) -> Checkpoint:
    recipe = manifest.recipe
    try:
        named = (model, None) if model else (recipe.model, recipe.revision)
        is_adapter = model and (find(model).folder / ADAPTER_CONFIG).exists()
        checkpoint = open_model(*named, None if is_adapter else recipe.lora)
    except CheckpointError as cause:
        raise CheckpointError(f"{cause} If the checkpoint has moved, give --model.") from cause
    if checkpoint.fingerprint != manifest.model_fingerprint:
        raise CheckpointError(
            f"{checkpoint.source.name} does not hold the weights that this engine was built from. "
            "Give those as --model, or rebuild the engine."
        )
    return checkpoint


class Reference:
    def __init__(
        self, checkpoint: Checkpoint, manifest: Manifest, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._manifest, self._device = manifest, device
        self._config = checkpoint.config
        loader = AutoModelForImageTextToText if self._config.is_multimodal else AutoModelForCausalLM
        # Its default attention leaves a soft cap out.
        is_capped = any(attention.soft_cap for attention in self._config.decoder.attentions)
        options = {"dtype": dtype, "attn_implementation": "eager" if is_capped else None}
        had_bars = transformers_logging.is_progress_bar_enabled()
        transformers_logging.disable_progress_bar()
        try:
            with quiet_libraries(), clean_view(checkpoint.source.folder) as folder:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
                rope = getattr(config.get_text_config(), "rope_parameters", None)
                _fix_longrope(rope or {}, manifest.max_seq_len)
                if self._config.quantization:  # which transformers needs other libraries to run
                    self.model: Any = _expanded(config, checkpoint, options).to(device)
                else:
                    self.model = loader.from_pretrained(
                        folder, config=config, trust_remote_code=False, **options
                    ).to(device)
        except Exception as cause:  # of many kinds, and none of them the engine's fault
            raise CheckpointError(
                f"transformers cannot load {checkpoint.source.name} to compare with: {cause} "
                "Check that there is memory for it."
            ) from cause
        finally:
            if had_bars:
                transformers_logging.enable_progress_bar()
        for name, weight in checkpoint.adapted_weights():
            self._put(name, weight.to(device, dtype))
        # The checkpoint's own may ask for sampling or penalties.
        self.model.generation_config = GenerationConfig(
            eos_token_id=manifest.end_tokens or None, pad_token_id=0
        )

    @torch.no_grad()
    def logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """The logits that precede each token of the answer, [tokens, V]."""
        tokens = torch.tensor([prompt + answer[:-1]], device=self._device)
        return (
            self.model(tokens, logits_to_keep=len(answer), use_cache=False).logits[0].float().cpu()
        )

    @torch.no_grad()
    def layer_by_layer(self, tokens: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings and each layer's output, [layers + 1, tokens, H], and the logits.

        Each layer, and the head, is fed what `states` has before it, so no error is passed on.
        """
        found, norm = [], self._module(self._config.family.names["norm"][0])

        def swap_input(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            found.append(arguments[0][0])
            return (states[len(found) - 1][None].to(arguments[0]), *arguments[1:])

        with ExitStack() as hooks:
            for module in (*self._layers, norm):
                hooks.enter_context(module.register_forward_pre_hook(swap_input))
            logits = self.model(torch.tensor([tokens], device=self._device), use_cache=False).logits
        return torch.stack(found), logits[0]

    def generate(
        self, prompt: list[int], max_tokens: int, **sampling: Any
    ) -> tuple[list[int], list[tuple[float, int]]]:
        """The new tokens, and a time and a token count for the call and then for each step."""
        clock, tokens = _Clock(), torch.tensor([prompt], device=self._device)
        with quiet_libraries():
            output = self.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=min(max_tokens, self._manifest.max_seq_len - len(prompt)),
                streamer=clock,
                **sampling,
            )
        return output[0, len(prompt) :].tolist(), clock.marks

    @torch.no_grad()
    def round_weights(self) -> None:
        """Give each matrix the weights that a quantized engine holds."""
        step: StepConfig = from_json(self._manifest.step)
        family, dtype = self._config.family, getattr(torch, step.dtype)

        def round_to(form: QuantScheme, module: Any, name: str = "weight") -> None:
            weight = getattr(module, name)
            is_turned = isinstance(module, Conv1D) or (
                weight.dim() == 3 and family.interleaved_experts
            )
            ours = weight.mT if is_turned else weight
            codes, scales = quantize(ours.flatten(0, -2), form.precision, dtype, form.block)
            rounded = dequantize(codes, scales.float(), form.precision).view(ours.shape)
            setattr(module, name, nn.Parameter(rounded.mT.contiguous() if is_turned else rounded))

        if step.quantize and step.quantize_head:
            round_to(HEAD_FORM, self.model.lm_head)
        for index, layer in enumerate(Step(step).decoder.layers):
            for name, linear in layer.named_modules():
                if not isinstance(linear, QuantizedLinear) or linear.form.published:
                    continue
                if name in MATRICES:
                    round_to(linear.form, self._layers[index].mlp.experts, _STACKED[name])
                    continue
                for part in family.names[f"layers.{{}}.{name}"]:
                    round_to(linear.form, self._module(part.format(index)))

    @property
    def _layers(self) -> Any:
        output = self._config.family.names["layers.{}.attention.output"][0]
        return self._module(output.partition(".{}")[0])

    def _put(self, name: str, weight: Tensor) -> None:
        """Over the checkpoint's. transformers stacks a layer's experts in two tensors."""
        if not (expert := _EXPERT.fullmatch(name)):
            module, _, kind = name.rpartition(".")
            return setattr(self._module(module), kind, nn.Parameter(weight))
        stack, index, part, kind = self._module(expert[1]), int(expert[2]), expert[3], expert[4]
        stacked = ("down_proj" if part == "down" else "gate_up_proj") + "_bias" * (kind == "bias")
        own, is_interleaved = (
            getattr(stack, stacked).data[index],
            self._config.family.interleaved_experts,
        )
        own = own.t() if is_interleaved else own
        if part != "down":
            own = own[int(part == "up") :: 2] if is_interleaved else own.chunk(2)[part == "up"]
        own.copy_(weight)

    def _module(self, name: str) -> Any:
        """By its name in a text-only model."""
        if self._config.is_multimodal and name.startswith("model."):
            name = name.replace("model.", "model.language_model.", 1)
        return self.model.get_submodule(name)


def _expanded(config: Any, checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    """The model, with the floats that a quantized checkpoint's codes stand for."""
    for each in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(each).pop(key, None)
    stored = checkpoint.files.stored
    plain = {
        stored[name]
        for name in checkpoint.shapes.keys() - checkpoint.quantized.keys()
        if name in stored
    }
    places = {(tensor.path, tensor.key) for tensor in plain}
    weights = {key: checkpoint.files.read_whole(path, key) for path, key in places}
    stacks: dict[str, list[Tensor]] = defaultdict(list)
    for name, matrix in checkpoint.quantized.items():
        where, weight = stored[next(iter(matrix.names.values()))], matrix.codes().expanded()
        if where.cut:
            stacks[where.key.removesuffix("_blocks")].append(weight)
        else:
            is_turned = checkpoint.is_transposed(name)
            weights[f"{where.key.rpartition('.')[0]}.weight"] = weight.t() if is_turned else weight
    for key, parts in stacks.items():
        halves = torch.stack(parts).unflatten(0, (-1, 1 + key.endswith("gate_up_proj")))
        is_interleaved = checkpoint.config.family.interleaved_experts
        weights[key] = (
            halves.permute(0, 3, 2, 1).flatten(2) if is_interleaved else halves.flatten(1, 2)
        )
    is_multimodal = checkpoint.config.is_multimodal
    models: Any = (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if is_multimodal else MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return models[type(config)].from_pretrained(None, config=config, state_dict=weights, **options)


class _Clock:
    """A streamer, which transformers calls with the prompt and then with each token."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def put(self, tokens: Tensor) -> None:
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def _fix_longrope(rope: dict[str, Any], max_seq_len: int) -> None:
    """transformers changes factors in mid-text, where an engine keeps one set throughout."""
    is_longrope = rope.get("rope_type") == "longrope"
    if is_longrope and max_seq_len > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]
