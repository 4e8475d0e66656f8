"""A Hugging Face checkpoint, as a stream of our decoder's weights."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from redraft.checkpoints.config import ModelConfig
from redraft.checkpoints.hub import ADAPTER_CONFIG, Source, find, locate, refuse_adapter
from redraft.checkpoints.lora import Change, Lora
from redraft.checkpoints.quantized_files import UNUSED, QuantizedMatrix
from redraft.checkpoints.stacked_experts import unstacked
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import CheckpointError, OptionError
from redraft.jsonfile import read_object
from redraft.models.decoder import Decoder, LayerSpec
from redraft.models.weights import fill

# What serves images, and Qwen3.5's own drafter.
_LEFT_OUT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
_OF_TEXT = re.compile(r"^(model\.)?(language_model\.)+")  # some fine-tunes were saved with several


def read_config(source: Source) -> dict[str, Any]:
    remedy = "Give a folder or a hub name in the Hugging Face format."
    return read_object(source.folder / "config.json", CheckpointError, remedy)


def open_model(name: str, revision: str | None = None, lora: str | None = None) -> "Checkpoint":
    """`name` may be an adapter alone, which names its base model."""
    source = find(name, revision)
    if (source.folder / "config.json").exists() or not (source.folder / ADAPTER_CONFIG).exists():
        refuse_adapter(source)
        return Checkpoint(source, Lora(find(lora)) if lora else None)
    if lora:
        raise OptionError(f"{name} is an adapter already. Give its base model, or drop --lora.")
    adapter = Lora(source)
    base = adapter.base
    try:
        return Checkpoint(locate(*base), adapter)
    except (CheckpointError, OptionError) as cause:
        raise CheckpointError(
            f"{name} is an adapter of {base[0]}. {cause} To use another copy of that model, name "
            f"it as base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from cause


class Checkpoint:
    def __init__(self, source: Source, lora: Lora | None = None) -> None:
        self.source, self.lora = source, lora
        self._raw_config = read_config(source)
        self.config = ModelConfig(self._raw_config, str(source.folder / "config.json"))
        names = self.config.family.names
        self._embedding, self._head = (f"{names[n][0]}.weight" for n in ("embedding", "head"))
        self._stored_tied = self.config.decoder.tied_head
        self._changes: dict[str, Change] = lora.changes(self.plain_name) if lora else {}
        if self._changes.keys() & {self._embedding, self._head}:
            self.config.decoder = replace(self.config.decoder, tied_head=False)
        for name, change in self._changes.items():
            change.check(self.shapes.get(name), transposed=self.is_transposed(name))

    def load_tokenizer(self) -> Tokenizer | None:
        adapter = self.lora.source.folder if self.lora else None
        return Tokenizer.of_checkpoint(self.source.folder, adapter)

    @cached_property
    def _files(self) -> TensorFiles:
        files = TensorFiles(self.source, self.plain_name)
        files.stored = unstacked(files.stored, interleaved=self.config.family.interleaved_experts)
        return files

    @cached_property
    def quantized(self) -> dict[str, QuantizedMatrix]:
        """The matrices that another tool has quantized, by the names that they would have."""
        if (config := self.config.quantization) is None:
            return {}
        return {
            name: QuantizedMatrix(self._files, module, shape, config)
            for name, shape in self.shapes.items()
            if len(shape) == 2
            and QuantizedMatrix.is_in(self._files, module := name.removesuffix(".weight"))
        }

    @cached_property
    def files(self) -> TensorFiles:
        """The weight files, downloaded if need be, and checked against the config."""
        files, plain = self._files, self.shapes.keys() - self.quantized.keys()
        expected = {
            name: shape[::-1] if self.is_transposed(name) else shape
            for name, shape in self.shapes.items()
            if name in plain
        }
        tied, embedding, head = self._stored_tied, self._embedding, self._head
        if tied:
            expected.pop(head, None)
        if tied and embedding not in files.stored and head in files.stored:
            expected[head] = expected.pop(embedding)  # either name may be the one that was kept
        ignored = ("rotary_emb.inv_freq", head, *self.config.family.unused)
        coded = {name for matrix in self.quantized.values() for name in matrix.names.values()}
        # AutoGPTQ gave a bias of zeros to matrices that had none.
        biases = {f"{name.removesuffix('weight')}bias" for name in self.quantized} - plain
        coded |= {name for name in biases & files.stored.keys() if not files.read(name).any()}
        files.check(expected, ignored + UNUSED * bool(coded), coded)
        has_both = tied and {head, embedding} <= files.stored.keys()
        if has_both and not torch.equal(files.read(head).float(), files.read(embedding).float()):
            raise CheckpointError(
                f"{self.source.name} ties its head to the embeddings, but stores a different "
                f"{head}. Set tie_word_embeddings to false in config.json to use that tensor."
            )
        return files

    def plain_name(self, name: str) -> str | None:
        """A tensor's name in a whole, text-only model. None for one that serves images."""
        has_more = self.config.is_multimodal or self.config.decoder.is_hybrid
        if has_more and _LEFT_OUT.match(name := _OF_TEXT.sub("", name)):
            return None
        name = ".".join(self.config.family.aliases.get(part, part) for part in name.split("."))
        # A checkpoint that was saved without its head lacks the first part of each name.
        body = self._embedding.partition(".")[0]
        return name if name.startswith((f"{body}.", "lm_head.")) else f"{body}.{name}"

    def is_transposed(self, name: str) -> bool:
        """Whether this tensor, if a matrix, is stored as [in, out]."""
        return self.config.family.transposed and bool(re.search(r"\.[0-9]+\.", name))

    @cached_property
    def fingerprint(self) -> str:
        """Tells one set of weights from another, however they are named, sharded or widened."""
        last = len(self.config.decoder.layers) - 1
        # A fine-tune may leave any kind of tensor as it was, so every kind is sampled.
        sampled = tuple(f"layers.{layer}." for layer in (0, last // 2, last))
        digest = hashlib.sha256(self.lora.fingerprint if self.lora else b"")
        for name, parts in self.layout.items():
            if name.startswith(sampled) or not name.startswith("layers."):
                for weight in map(self.read, islice(parts, 3)):  # a few of any experts
                    digest.update(weight[:: -(-len(weight) // 64)].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Without that file, config.json stands in for it, as in transformers."""
        if (path := self.source.folder / "generation_config.json").exists():
            return read_object(path, CheckpointError, "Correct or remove it.")
        return self._raw_config

    def end_tokens(self) -> list[int]:
        """The end tokens that the two config files name, the generation config's first."""
        configs = [self.generation_config, self._raw_config]
        configs += [self.config.fields] if self.config.is_multimodal else []
        named = [each.get("eos_token_id") for each in configs]
        tokens = [t for value in named for t in (value if isinstance(value, list) else [value])]
        if odd := [token for token in tokens if token is not None and type(token) is not int]:
            raise CheckpointError(
                f"{self.source.name} has {odd[0]!r} as an eos_token_id, in config.json or "
                "generation_config.json. Make it an integer."
            )
        return [token for token in tokens if token is not None]

    def embedding_weight(self) -> Tensor:
        return self.read(self._embedding)

    def head_weight(self) -> Tensor:
        return self.read(self._embedding if self.config.decoder.tied_head else self._head)

    def decoder_weights(
        self, capacity: int, max_seq_len: int, layers: Sequence[LayerSpec] = ()
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the Decoder's state dict one tensor at a time, in the dtypes stored. A matrix is
        left in its published codes if `layers` says so, and is otherwise expanded."""
        model, reorder = self.config.decoder, self.config.family.reorder
        kept = {
            f"layers.{index}.{module}.weight": form
            for index, layer in enumerate(layers)
            for module, form in layer.forms
            if form.published
        }
        for name, parts in self.layout.items():
            stem, _, kind = name.rpartition(".")
            if form := kept.get(name):
                pieces = [self.quantized[part].codes().in_form(form) for part in parts]
                if form.ordered:
                    yield f"{stem}.order", self.quantized[next(iter(parts))].codes().order
            else:
                pieces = [{kind: self.read(part)} for part in parts]
            for kind in list(pieces[0]):
                tensors = [piece.pop(kind) for piece in pieces]
                weight = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
                del tensors
                yield f"{stem}.{kind}", reorder(name, weight, model) if reorder else weight
        self.files.forget()
        if model.rotary_size:
            tables = self.config.rotary_tables(capacity, max_seq_len)
            yield from zip(("rotary_cos", "rotary_sin"), tables, strict=True)

    def load_decoder(self, capacity: int, dtype: torch.dtype, device: torch.device) -> Decoder:
        with torch.device("meta"):
            decoder = Decoder(self.config.decoder, capacity)
        weights = self.decoder_weights(capacity, capacity)
        return fill(decoder, ((name, weight.to(device, dtype)) for name, weight in weights))

    def adapted_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that the adapter changes, named and laid out as transformers has them."""
        for name in self._changes:
            yield name, self.read(name).t() if self.is_transposed(name) else self.read(name)

    def is_adapted(self, name: str) -> bool:
        return name in self._changes

    def read(self, name: str) -> Tensor:
        """In floats, and with the adapter's change. A matrix is [out, in]."""
        stored, transposed = name, self.is_transposed(name)
        if self._stored_tied and name in (self._embedding, self._head):
            stored = self._embedding if self._embedding in self.files.stored else self._head
        if stored in self.quantized:
            weight = self.quantized[stored].codes().expanded()
        else:
            weight = self.files.read(stored)
            weight = weight.t().contiguous() if transposed else weight
        change = self._changes.get(name)
        return change.applied(weight, transposed=transposed) if change else weight

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for parts in self.layout.values() for name, shape in parts.items()}

    @cached_property
    def layout(self) -> dict[str, dict[str, tuple[int, ...]]]:
        with torch.device("meta"):
            return layout_of(Decoder(self.config.decoder, 1), self.config.family.names)


def layout_of(
    root: nn.Module, names: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of the module's parameters, the names and shapes of its parts in a file."""
    layout = {}
    for name, weight in root.named_parameters():
        module, _, kind = name.rpartition(".")
        own, owner = (re.sub("[0-9]+", "{}", each) for each in (name, module))
        parts = names.get(own) or [f"{part}.{kind}" for part in names[owner]]
        is_joined = len(parts) > 1 or "{e}" in parts[0]
        rows: Any = root.get_submodule(module).sizes if is_joined else [len(weight)]
        indices = re.findall("[0-9]+", module)
        layout[name] = {
            parts[i % len(parts)].format(*indices, e=i // len(parts)): (count, *weight.shape[1:])
            for i, count in enumerate(rows)
        }
    return layout
