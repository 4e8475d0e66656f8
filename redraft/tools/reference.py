"""The checkpoint that an engine was built from, run by transformers."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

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
from redraft.checkpoints.quantized_files import QuantizedMatrix
from redraft.errors import CheckpointError
from redraft.format.manifest import Manifest
from redraft.jsonfile import clean_view
from redraft.models.experts import MATRICES
from redraft.models.quantization import HEAD_FORM, QuantizedLinear
from redraft.models.spec import QuantScheme, from_json
from redraft.plugins.ops.quantized import dequantize
from redraft.progress import Reporter
from redraft.quiet import quiet_libraries
from redraft.runtime.outputs.results import Scores
from redraft.step.config import StepConfig
from redraft.step.step import Step
from redraft.tools import library_readers
from redraft.tools.library_readers import ADAPTER, CODES, PEFT, Dequantizer, LibraryReaders

# transformers stacks all of a layer's experts in two tensors. These are its names for ours.
_EXPERT_STACKS = dict(zip(MATRICES, ("gate_up_proj", "down_proj"), strict=True))
_EXPERT_TENSOR = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<index>[0-9]+)"
    r"\.(?P<matrix>gate|up|down)_proj\.(?P<kind>weight|bias)"
)


def find_checkpoint(manifest: Manifest, model: str | None) -> Checkpoint:
    """Open the checkpoint that an engine was built from. `model` says where, if it has moved."""
    recipe = manifest.recipe
    try:
        if not model:
            checkpoint = open_model(recipe.model, recipe.revision, lora=recipe.lora)
        elif (find(model).folder / ADAPTER_CONFIG).exists():  # An adapter names its base model.
            checkpoint = open_model(model)
        else:
            checkpoint = open_model(model, lora=recipe.lora)
    except CheckpointError as cause:
        raise CheckpointError(f"{cause} If the checkpoint has moved, give --model.") from cause
    if checkpoint.fingerprint != manifest.model_fingerprint:
        raise CheckpointError(
            f"{checkpoint.source.name} does not hold the weights that this engine was built from. "
            "Give those as --model, or rebuild the engine."
        )
    return checkpoint


class StreamEvent(NamedTuple):
    """Some tokens that transformers passed to its streamer."""

    time: float  # by time.perf_counter
    token_count: int


class TimedGeneration(NamedTuple):
    tokens: list[int]  # the new ones
    started_at: float
    steps: list[StreamEvent]  # The first of these is the prefill.


class TransformersReference:
    """A checkpoint loaded by transformers, and set up to compute what the engine should."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        manifest: Manifest,
        dtype: torch.dtype,
        device: torch.device,
        *,
        use_libraries: bool = False,
    ) -> None:
        """With `use_libraries`, an adapter or quantized weights are read by their own library."""
        self._manifest = manifest
        self._layout = checkpoint.layout
        self._device = device
        self._config = checkpoint.config
        readers = LibraryReaders(enabled=use_libraries)
        load = partial(_load_model, checkpoint, dtype, manifest.max_seq_len, readers)
        merged = None
        try:
            if checkpoint.lora:
                merged = readers.attempt(
                    ADAPTER, PEFT, lambda: library_readers.merged_by_peft(load(), checkpoint)
                )
            self.model: Any = (load() if merged is None else merged).to(device)
        except Exception as cause:  # It raises many kinds, and none is the engine's fault.
            raise CheckpointError(
                f"transformers cannot load {checkpoint.source.name} to compare with: {cause} "
                "Check that there is memory for it."
            ) from cause
        if merged is None:
            for name, weight in checkpoint.adapted_weights():
                self._replace_weight(name, weight.to(device, dtype))
        self.notes = list(readers.notes.values())  # for the user, on who read the checkpoint
        # The checkpoint's generation config may ask for sampling or penalties.
        self.model.generation_config = GenerationConfig(
            eos_token_id=manifest.end_tokens or None, pad_token_id=0
        )

    @torch.no_grad()
    def logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """The logits that precede each token of the answer, [tokens, V]."""
        tokens = torch.tensor([prompt + answer[:-1]], device=self._device)
        output = self.model(tokens, logits_to_keep=len(answer), use_cache=False)
        return output.logits[0].float().cpu()

    @torch.no_grad()
    def layer_by_layer(self, tokens: list[int], engine_states: Tensor) -> Scores:
        """The logits, and the embeddings with each layer's output, [layers + 1, tokens, H].

        `engine_states` has that shape too. Each layer, and the final norm, is fed the engine's
        state in place of the output of the layer before, so that no error is passed on.
        """
        states: list[Tensor] = []

        def swap_input(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden, *other_arguments = arguments
            engine_hidden = engine_states[len(states)][None].to(hidden)
            states.append(hidden[0])
            return (engine_hidden, *other_arguments)

        final_norm = self._module(self._config.family.names["norm"][0])
        with ExitStack() as hooks:
            for module in (*self._layers, final_norm):
                hooks.enter_context(module.register_forward_pre_hook(swap_input))
            output = self.model(torch.tensor([tokens], device=self._device), use_cache=False)
        return Scores(logits=output.logits[0], layer_states=torch.stack(states))

    def generate(self, prompt: list[int], max_tokens: int, **options: Any) -> TimedGeneration:
        """Call transformers' `generate` with `options`, and note when each step ends."""
        streamer = _TimingStreamer()
        tokens = torch.tensor([prompt], device=self._device)
        with quiet_libraries():
            output = self.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=min(max_tokens, self._manifest.max_seq_len - len(prompt)),
                streamer=streamer,
                **options,
            )
        prompt_event, *steps = streamer.events
        return TimedGeneration(output[0, len(prompt) :].tolist(), prompt_event.time, steps)

    @torch.no_grad()
    def round_weights(self) -> None:
        """Round each matrix that the build quantized to the values that the engine holds."""
        step: StepConfig = from_json(self._manifest.step)
        if step.quantize and step.quantize_head:
            self._round_matrix(self.model.lm_head, "weight", HEAD_FORM, step)
        for index, layer in enumerate(Step(step).decoder.layers):
            for name, linear in layer.named_modules():
                # A matrix that the checkpoint stores quantized is already rounded.
                if not isinstance(linear, QuantizedLinear) or linear.scheme.published:
                    continue
                if name in _EXPERT_STACKS:
                    first_part = self._config.family.names[f"layers.{{}}.{name}"][0]
                    experts = self._module(first_part.partition(".{e}")[0].format(index))
                    self._round_matrix(experts, _EXPERT_STACKS[name], linear.scheme, step)
                    continue
                # One of the engine's matrices may join several of the checkpoint's.
                for part in self._layout[f"layers.{index}.{name}.weight"]:
                    module = self._module(part.removesuffix(".weight"))
                    self._round_matrix(module, "weight", linear.scheme, step)

    def _round_matrix(
        self, module: nn.Module, name: str, scheme: QuantScheme, step: StepConfig
    ) -> None:
        """Quantize and dequantize the parameter `name`, which is a matrix or a stack of them."""
        weight = getattr(module, name)
        is_interleaved_stack = weight.dim() == 3 and self._config.family.interleaved_experts
        is_transposed = isinstance(module, Conv1D) or is_interleaved_stack
        if is_transposed:
            weight = weight.mT  # The engine quantizes a matrix as [out, in].
        codes, scales = step.quantized(weight.flatten(0, -2), scheme)
        rounded = dequantize(codes, scales.float(), scheme.precision).view(weight.shape)
        if is_transposed:
            rounded = rounded.mT.contiguous()
        setattr(module, name, nn.Parameter(rounded))

    @property
    def _layers(self) -> Any:
        """transformers' list of decoder layers."""
        name_in_layer = self._config.family.names["layers.{}.attention.output"][0]
        list_name, _, _ = name_in_layer.partition(".{}")
        return self._module(list_name)

    def _replace_weight(self, name: str, weight: Tensor) -> None:
        """Put `weight` in the place of the checkpoint's tensor `name`."""
        expert_match = _EXPERT_TENSOR.fullmatch(name)
        if expert_match:
            self._expert_view(expert_match).copy_(weight)
        else:
            module_name, _, parameter_name = name.rpartition(".")
            setattr(self._module(module_name), parameter_name, nn.Parameter(weight))

    def _expert_view(self, name: re.Match[str]) -> Tensor:
        """The part of transformers' stack of experts that holds one tensor of one expert."""
        stack_name = "down_proj" if name["matrix"] == "down" else "gate_up_proj"
        if name["kind"] == "bias":
            stack_name += "_bias"
        stack = getattr(self._module(name["experts"]), stack_name)
        expert = stack.data[int(name["index"])]
        is_interleaved = self._config.family.interleaved_experts
        if is_interleaved:
            expert = expert.t()
        if name["matrix"] == "down":
            return expert
        if is_interleaved:
            gate = expert[0::2]
            up = expert[1::2]
        else:
            gate, up = expert.chunk(2)
        return gate if name["matrix"] == "gate" else up

    def _module(self, name: str) -> Any:
        """The submodule that a text-only model would call `name`."""
        if self._config.is_multimodal and name.startswith("model."):
            name = name.replace("model.", "model.language_model.", 1)
        return self.model.get_submodule(name)


def reference_for_checks(
    checkpoint: Checkpoint, manifest: Manifest, reporter: Reporter
) -> TransformersReference:
    """Load the reference in fp32, with as little of redraft's reading as can be, and say so."""
    with reporter.task("Loading the checkpoint in transformers"):
        reference = TransformersReference(
            checkpoint, manifest, torch.float32, torch.device("cpu"), use_libraries=True
        )
    for note in reference.notes:
        reporter.say(note)
    return reference


def _load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, max_seq_len: int, readers: LibraryReaders
) -> Any:
    """Load the checkpoint with transformers, quietly, and without running any code from it."""
    # transformers' default attention leaves a soft cap out.
    is_capped = any(attention.soft_cap for attention in checkpoint.config.decoder.attentions)
    options = {"dtype": dtype, "attn_implementation": "eager" if is_capped else None}
    with _no_progress_bars(), quiet_libraries(), clean_view(checkpoint.source.folder) as folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        rope = getattr(config.get_text_config(), "rope_parameters", None)
        _fix_longrope(rope or {}, max_seq_len)
        is_multimodal = checkpoint.config.is_multimodal
        loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        if checkpoint.config.quantization is None:
            return loader.from_pretrained(folder, config=config, trust_remote_code=False, **options)

        method = checkpoint.config.quantization.method

        def by_library() -> Any:
            if method in library_readers.TRANSFORMERS_SETTINGS:
                expand = library_readers.expanded_by_transformers
                return expand(loader, folder, method, config, options)
            dequantize = library_readers.dequantizer(checkpoint, method)
            return _load_dequantized(checkpoint, config, options, dequantize)

        model = readers.attempt(CODES, library_readers.LIBRARIES.get(method), by_library)
        if model is None:
            model = _load_dequantized(checkpoint, config, options, _by_redraft)
        return model


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            transformers_logging.enable_progress_bar()


def _by_redraft(checkpoint: Checkpoint, matrix: QuantizedMatrix) -> Tensor:
    return matrix.codes().expanded()


def _load_dequantized(
    checkpoint: Checkpoint, config: Any, options: dict[str, Any], dequantize: Dequantizer
) -> Any:
    """Load a quantized checkpoint as floats, which `dequantize` makes of each matrix."""
    for section in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(section).pop(key, None)
    weights = _unquantized_weights(checkpoint) | _dequantized_weights(checkpoint, dequantize)
    model_classes: Any = MODEL_FOR_CAUSAL_LM_MAPPING
    if checkpoint.config.is_multimodal:
        model_classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model_class = model_classes[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=weights, **options)


def _unquantized_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors that a quantized checkpoint stores as floats, by their keys in its files."""
    stored = checkpoint.files.stored
    names = checkpoint.shapes.keys() - checkpoint.quantized.keys()
    # Several names may be slices of one stored tensor, which is read only once.
    locations = {(stored[name].path, stored[name].key) for name in names if name in stored}
    return {key: checkpoint.files.read_whole(path, key) for path, key in locations}


def _dequantized_weights(checkpoint: Checkpoint, dequantize: Dequantizer) -> dict[str, Tensor]:
    """The quantized matrices as floats, named and laid out as transformers has them."""
    weights = {}
    expert_matrices: dict[str, list[Tensor]] = defaultdict(list)
    for name, matrix in checkpoint.quantized.items():
        stored = checkpoint.files.stored[next(iter(matrix.names.values()))]
        weight = dequantize(checkpoint, matrix)
        if stored.cut:  # It is one expert's slice of a stack.
            expert_matrices[stored.key.removesuffix("_blocks")].append(weight)
        else:
            module_name, _, _ = stored.key.rpartition(".")
            is_transposed = checkpoint.is_transposed(name)
            weights[f"{module_name}.weight"] = weight.t() if is_transposed else weight

    for key, matrices in expert_matrices.items():
        per_expert = 2 if key.endswith("gate_up_proj") else 1
        stack = torch.stack(matrices).unflatten(0, (-1, per_expert))  # [experts, 1 or 2, out, in]
        if checkpoint.config.family.interleaved_experts:
            weights[key] = stack.permute(0, 3, 2, 1).flatten(2)
        else:
            weights[key] = stack.flatten(1, 2)
    return weights


class _TimingStreamer:
    """A streamer, which transformers calls with the prompt and then with each step's tokens."""

    def __init__(self) -> None:
        self.events: list[StreamEvent] = []

    def put(self, tokens: Tensor) -> None:
        self.events.append(StreamEvent(time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def _fix_longrope(rope: dict[str, Any], max_seq_len: int) -> None:
    """Make transformers use one set of LongRoPE factors throughout a text, as an engine does."""
    is_longrope = rope.get("rope_type") == "longrope"
    if is_longrope and max_seq_len > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]
