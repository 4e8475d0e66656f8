"""A Hugging Face checkpoint, as a stream of our decoder's weights."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from redraft.checkpoints.bitsandbytes import BitsandbytesBase, refuse_bitsandbytes_base
from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.generation_config import eos_token_ids
from redraft.checkpoints.hub import ADAPTER_CONFIG, Source, find, locate, refuse_adapter
from redraft.checkpoints.layer_tables import with_a_table_for_each_layer
from redraft.checkpoints.lora import Lora, WeightUpdate
from redraft.checkpoints.lora_experts import ExpertUpdate, expert_updates
from redraft.checkpoints.quantized_config import read_modelopt_file
from redraft.checkpoints.quantized_files import ACTIVATION_SCALES, QuantizedMatrix
from redraft.checkpoints.stacked_experts import unstacked
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import CheckpointError, OptionError
from redraft.jsonfile import read_object
from redraft.models.decoder import Decoder, LayerSpec
from redraft.models.spec import QuantScheme
from redraft.models.weights import fill

# The modules that serve images, and Qwen3.5's MTP head, which `StoredMtpHead` reads.
_LEFT_OUT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
# What a multimodal model puts before its text model's names. Some fine-tunes repeat it.
_TEXT_MODEL_PREFIX = re.compile(r"^(model\.)?(language_model\.)+")
# How much of a weight goes into the fingerprint. Drafters store it, so these must never change.
_FINGERPRINT_ROWS = 64
_FINGERPRINT_PARTS = 3  # all of a fused matrix, or the first few of a layer's experts

# For each of our parameters, the names and shapes of the stored tensors that are joined to make it.
Layout = dict[str, dict[str, tuple[int, ...]]]


def read_config(source: Source) -> dict[str, Any]:
    remedy = "Give a folder or a hub name in the Hugging Face format."
    return read_object(source.folder / "config.json", CheckpointError, remedy)


def open_model(name: str, revision: str | None = None, lora: str | None = None) -> "Checkpoint":
    """Open a folder or a hub name. `name` may be an adapter, which then names its base model."""
    source = find(name, revision)
    has_config = (source.folder / "config.json").exists()
    has_adapter = (source.folder / ADAPTER_CONFIG).exists()
    if has_config or not has_adapter:
        refuse_adapter(source)
        return Checkpoint(source, Lora(find(lora)) if lora else None)
    if lora:
        raise OptionError(f"{name} is an adapter already. Give its base model, or drop --lora.")
    adapter = Lora(source)
    base_name, base_revision = adapter.base
    try:
        return Checkpoint(locate(base_name, base_revision), adapter)
    except BitsandbytesBase:  # which gives its own remedy
        raise
    except (CheckpointError, OptionError) as cause:
        raise CheckpointError(
            f"{name} is an adapter of {base_name}. {cause} To use another copy of that model, name "
            f"it as base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from cause


class Checkpoint:
    """A model's config and weights, with any LoRA adapter merged into each weight as it is read.

    A tensor goes by its name in transformers, such as model.layers.0.mlp.up_proj.weight. `layout`
    says which of these make up each parameter of our Decoder.
    """

    def __init__(self, source: Source, lora: Lora | None = None) -> None:
        self.source = source
        self.lora = lora
        self._raw_config = read_config(source)
        if lora:
            refuse_bitsandbytes_base(source, self._raw_config, lora.source)
        self.config = ModelConfig(self._raw_config, str(source.folder / "config.json"))
        self._find_modelopt_settings()
        names = self.config.family.names
        self._embedding_name = f"{names['embedding'][0]}.weight"
        self._lm_head_name = f"{names['head'][0]}.weight"
        self._is_stored_tied = self.config.decoder.tied_head

        self._updates: dict[str, WeightUpdate | ExpertUpdate] = {}
        if lora:
            self._adapt(lora)

    def _adapt(self, lora: Lora) -> None:
        """Find what the adapter does to each tensor, and check that it suits the model."""
        updates = lora.updates(self.plain_name)
        if self._embedding_name in updates or self._lm_head_name in updates:
            self.config.decoder = replace(self.config.decoder, tied_head=False)
        for name, update in updates.items():
            update.check(self.shapes.get(name), transposed=self.is_transposed(name))
        self._updates.update(updates)
        interleaved = self.config.family.interleaved_experts
        self._updates.update(
            expert_updates(lora, self.plain_name, self.shapes, interleaved=interleaved)
        )
        if not self._updates:
            raise lora.mismatch("changes nothing in the text model")

    def _find_modelopt_settings(self) -> None:
        quantization = self.config.quantization or read_modelopt_file(self.source.folder)
        is_modelopt = quantization is not None and quantization.method == "modelopt"
        if is_modelopt and self.config.family.interleaved_experts:
            raise CheckpointError(
                f"{self.source.name} is from ModelOpt, which stores this family's experts in a "
                "layout that redraft does not read. Build from the original weights."
            )
        self.config.quantization = quantization

    def load_tokenizer(self) -> Tokenizer | None:
        adapter = self.lora.source.folder if self.lora else None
        return Tokenizer.of_checkpoint(self.source.folder, adapter)

    @cached_property
    def layout(self) -> Layout:
        with torch.device("meta"):
            return layout_of(Decoder(self.config.decoder, 1), self.config.family.names)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the config calls for. A matrix is [out, in]."""
        return {name: shape for parts in self.layout.values() for name, shape in parts.items()}

    @cached_property
    def quantized(self) -> dict[str, QuantizedMatrix]:
        """The matrices that another tool has quantized, by the names that they have in floats."""
        quantization = self.config.quantization
        if quantization is None:
            return {}
        matrices = {}
        for name, shape in self.shapes.items():
            module = name.removesuffix(".weight")
            if len(shape) == 2 and QuantizedMatrix.is_in(self._unchecked_files, module):
                matrices[name] = QuantizedMatrix(self._unchecked_files, module, shape, quantization)
        return matrices

    @cached_property
    def files(self) -> TensorFiles:
        """The weight files, downloaded if need be, and checked against the config."""
        files = self._unchecked_files
        ignored = ("rotary_emb.inv_freq", self._lm_head_name, *self.config.family.unused)
        if self.config.quantization:  # which may be of the cache alone
            ignored += ACTIVATION_SCALES
        files.check(self._expected_floats(), ignored, others=self._quantized_parts())
        if self._is_stored_tied:
            self._check_tied_copies_agree()
        return files

    @cached_property
    def _unchecked_files(self) -> TensorFiles:
        files = TensorFiles(self.source, self.plain_name)
        files.stored = unstacked(files.stored, interleaved=self.config.family.interleaved_experts)
        if self.config.decoder.layer_embeddings:
            layers = len(self.config.decoder.layers)
            files.stored = with_a_table_for_each_layer(files.stored, layers)
        return files

    def _expected_floats(self) -> dict[str, tuple[int, ...]]:
        """Return the float tensors that the files must hold, with their shapes as stored."""
        expected = {
            name: shape[::-1] if self.is_transposed(name) else shape
            for name, shape in self.shapes.items()
            if name not in self.quantized
        }
        if self._is_stored_tied:
            # The one matrix may be stored under either name.
            stored = self._unchecked_files.stored
            expected.pop(self._lm_head_name, None)
            if self._embedding_name not in stored and self._lm_head_name in stored:
                expected[self._lm_head_name] = expected.pop(self._embedding_name)
        return expected

    def _quantized_parts(self) -> set[str]:
        """Return the names of the quantized matrices' tensors: codes, scales and the like."""
        files = self._unchecked_files
        parts: set[str] = set()
        for name, matrix in self.quantized.items():
            parts.update(matrix.names.values())
            # AutoGPTQ gave a bias of zeros to matrices that had none.
            bias = f"{name.removesuffix('weight')}bias"
            if bias not in self.shapes and bias in files.stored and not files.read(bias).any():
                parts.add(bias)
        return parts

    def _check_tied_copies_agree(self) -> None:
        files = self._unchecked_files
        if self._lm_head_name not in files.stored or self._embedding_name not in files.stored:
            return
        lm_head = files.read(self._lm_head_name).float()
        embedding = files.read(self._embedding_name).float()
        if not torch.equal(lm_head, embedding):
            raise CheckpointError(
                f"{self.source.name} ties its head to the embeddings, but stores a different "
                f"{self._lm_head_name}. Set tie_word_embeddings to false in config.json to use "
                "that tensor."
            )

    def plain_name(self, name: str) -> str | None:
        """Return a stored tensor's name in a text-only causal model, or None to leave it out."""
        if self.config.is_multimodal or self.config.decoder.is_hybrid:
            name = _TEXT_MODEL_PREFIX.sub("", name)
            if _LEFT_OUT.match(name):
                return None
        name = ".".join(self.config.family.aliases.get(part, part) for part in name.split("."))
        # A checkpoint that was saved without its LM head lacks the first part of each name.
        root = self._embedding_name.partition(".")[0]
        if not name.startswith((f"{root}.", "lm_head.")):
            name = f"{root}.{name}"
        leaves_out = self.config.family.leaves_out
        return None if leaves_out and leaves_out(name, self.config.decoder) else name

    def is_transposed(self, name: str) -> bool:
        """Whether this tensor, if it is a matrix, is stored as [in, out], as in GPT-2's layers."""
        return self.config.family.transposed and bool(re.search(r"\.[0-9]+\.", name))

    def is_adapted(self, name: str) -> bool:
        return name in self._updates

    @cached_property
    def fingerprint(self) -> str:
        """A hash that tells one set of weights from another, however they are stored."""
        last = len(self.config.decoder.layers) - 1
        # A fine-tune may leave any kind of tensor as it was, so every kind is sampled.
        sampled_layers = tuple(f"layers.{layer}." for layer in (0, last // 2, last))
        digest = hashlib.sha256(self.lora.fingerprint if self.lora else b"")
        for name, parts in self.layout.items():
            if name.startswith("layers.") and not name.startswith(sampled_layers):
                continue
            if name.startswith("layer_embeddings.tables."):  # these are read only all at once
                continue
            for part in islice(parts, _FINGERPRINT_PARTS):
                weight = self.read(part)
                stride = math.ceil(len(weight) / _FINGERPRINT_ROWS)
                digest.update(weight[::stride].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The content of generation_config.json, or else of config.json, as in transformers."""
        path = self.source.folder / "generation_config.json"
        if path.exists():
            return read_object(path, CheckpointError, "Correct or remove it.")
        return self._raw_config

    def end_tokens(self) -> list[int]:
        """Return the end tokens that the two config files name, the generation config's first."""
        configs = [self.generation_config, self._raw_config]
        if self.config.is_multimodal:
            configs.append(self.config.fields)
        return eos_token_ids(configs, self.source.name)

    def read(self, name: str) -> Tensor:
        """Return a tensor in floats, with any adapter merged in. A matrix is [out, in]."""
        transposed = self.is_transposed(name)
        stored_name = self._stored_name(name)
        if stored_name in self.quantized:
            weight = self.quantized[stored_name].codes().expanded()
        elif transposed:
            weight = self.files.read(stored_name).t().contiguous()
        else:
            weight = self.files.read(stored_name)
        if name in self._updates:
            return self._updates[name].apply_to(weight, transposed=transposed)
        return weight

    def _stored_name(self, name: str) -> str:
        """Of a tied embedding and LM head, only one may be stored. Either name leads to it."""
        tied_names = (self._embedding_name, self._lm_head_name)
        if not self._is_stored_tied or name not in tied_names:
            return name
        if self._embedding_name in self.files.stored:
            return self._embedding_name
        return self._lm_head_name

    def embedding_weight(self) -> Tensor:
        return self.read(self._embedding_name)

    def lm_head_weight(self) -> Tensor:
        """Return the LM head's matrix."""
        if self.config.decoder.tied_head:
            return self.read(self._embedding_name)
        return self.read(self._lm_head_name)

    def adapted_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that the adapter changes, laid out as transformers has them."""
        for name in self._updates:
            weight = self.read(name)
            yield name, weight.t() if self.is_transposed(name) else weight

    def decoder_weights(
        self, capacity: int, max_seq_len: int, layers: Sequence[LayerSpec] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the Decoder's state dict one tensor at a time, in the dtypes that are stored.

        A quantized matrix keeps its published codes if `layers` says so, and is otherwise expanded.
        """
        published_schemes = {
            f"layers.{index}.{module}.weight": scheme
            for index, layer in enumerate(layers)
            for module, scheme in layer.forms
            if scheme.published
        }
        for name, parts in self.layout.items():
            if name in published_schemes:
                yield from self._published_tensors(name, published_schemes[name])
            else:
                yield name, self._join(name, [self.read(part) for part in parts])
        self.files.forget()
        if self.config.decoder.rotary_size:
            cos, sin = self.config.rotary_tables(capacity, max_seq_len)
            yield "rotary_cos", cos
            yield "rotary_sin", sin

    def _published_tensors(self, name: str, scheme: QuantScheme) -> Iterator[tuple[str, Tensor]]:
        """Yield the codes, the scales and so on that take the place of our matrix `name`."""
        module = name.removesuffix(".weight")
        matrices = [self.quantized[part] for part in self.layout[name]]
        parts = [matrix.codes().in_scheme(scheme) for matrix in matrices]
        if scheme.ordered:
            yield f"{module}.order", matrices[0].codes().order
        for kind in list(parts[0]):
            # Each tensor is popped, so that its memory is freed once it has been joined.
            yield f"{module}.{kind}", self._join(name, [part.pop(kind) for part in parts])

    def _join(self, name: str, parts: list[Tensor]) -> Tensor:
        """Stack the rows of the parts of our parameter `name`, and put them in our order."""
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        parts.clear()  # frees them before `reorder` makes another copy
        reorder = self.config.family.reorder
        return reorder(name, weight, self.config.decoder) if reorder else weight

    def load_decoder(self, capacity: int, dtype: torch.dtype, device: torch.device) -> Decoder:
        with torch.device("meta"):
            decoder = Decoder(self.config.decoder, capacity)
        weights = self.decoder_weights(capacity, max_seq_len=capacity)
        return fill(decoder, ((name, weight.to(device, dtype)) for name, weight in weights))


def layout_of(root: nn.Module, names: Mapping[str, Sequence[str]]) -> Layout:
    """Find the stored tensors that make up each of `root`'s parameters.

    `names` maps our modules to the checkpoint's, as in "layers.{}.mlp.gate_up" to
    ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"]. {} is an index in our name,
    and {e} is each expert's index in turn. A parameter may also be listed by its own name.
    """
    layout: Layout = {}
    for name, weight in root.named_parameters():
        module, _, kind = name.rpartition(".")
        templates = names.get(_without_indices(name))
        if not templates:
            templates = [f"{part}.{kind}" for part in names[_without_indices(module)]]
        is_joined = len(templates) > 1 or "{e}" in templates[0]
        row_counts: Any = root.get_submodule(module).sizes if is_joined else [len(weight)]
        indices = re.findall("[0-9]+", module)
        layout[name] = {}
        for position, rows in enumerate(row_counts):
            expert, part = divmod(position, len(templates))
            stored_name = templates[part].format(*indices, e=expert)
            layout[name][stored_name] = (rows, *weight.shape[1:])
    return layout


def _without_indices(name: str) -> str:
    return re.sub("[0-9]+", "{}", name)
