"""Splitting a model over ranks: which sizes divide it, and each rank's part of each weight."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from redraft.errors import OptionError
from redraft.format.recipe import MAX_RANKS
from redraft.models.decoder import SUMMED, Decoder
from redraft.models.quantization import matrices_of
from redraft.models.spec import Indivisible
from redraft.models.weights import Weights
from redraft.plugins.ops.quantized import BLOCK
from redraft.step.config import StepConfig
from redraft.step.step import Step

_LM_HEAD = "decoder.head."
_LM_HEAD_WEIGHT = "decoder.head.weight"
_EMBEDDING_WEIGHT = "decoder.embedding.weight"


def with_ranks(step: StepConfig, ranks: int) -> StepConfig:
    """The config of one rank's step, when the model is split over `ranks`."""
    return replace(step, decoder=replace(step.decoder, ranks=ranks))


def check_ranks(step: StepConfig, ranks: int) -> None:
    """Refuse a --tp-size that does not divide the model, and list those that do."""
    if ranks == 1:
        return
    obstacle = _indivisible_part(step, ranks)
    if obstacle:
        sizes = [str(size) for size in range(2, MAX_RANKS + 1) if not _indivisible_part(step, size)]
        remedy = f"Use one of {', '.join(sizes)}." if sizes else "No size would, so drop it."
        raise OptionError(f"--tp-size {ranks} does not divide this model: see {obstacle}. {remedy}")


def _indivisible_part(step: StepConfig, ranks: int) -> str | None:
    """Words for the part of the model that cannot be split over `ranks`, if there is one."""
    distinct_layers = tuple(dict.fromkeys(step.decoder.layers))
    try:
        with torch.device("meta"):
            decoder = Decoder(replace(step.decoder, layers=distinct_layers, ranks=ranks), 1)
    except Indivisible as cause:
        return str(cause)
    for layer, spec in zip(decoder.layers, distinct_layers, strict=True):
        for name, matrix in matrices_of(layer).items():
            scheme = dict(spec.forms).get(name, step.scheme)
            # The matrices whose outputs the ranks sum are cut by column, as blocks are.
            if scheme and name in SUMMED:
                block = scheme.block or BLOCK
                if matrix.in_features % block:
                    return f"its quantized blocks of {block}, which would be cut in {name}"
    return None


def shard(weights: Weights, step: StepConfig, rank: int) -> Iterator[tuple[str, Tensor]]:
    """Yield one rank's part of each of the whole step's weights.

    They are already quantized, so every --tp-size runs the same numbers.
    """
    model = step.decoder
    shapes = {name: tensor.shape for name, tensor in Step(step).state_dict().items()}
    whole_modules = _unquantized_modules(step, ranks=1)
    rank_modules = _unquantized_modules(step, model.ranks)

    for name, weight in weights:
        # Every rank keeps the whole embedding, so a tied LM head needs a copy of its own part.
        if name == _EMBEDDING_WEIGHT and model.tied_head and _LM_HEAD_WEIGHT in shapes:
            yield _LM_HEAD_WEIGHT, _vocabulary_part(weight, shapes[_LM_HEAD_WEIGHT][0], rank)

        module, _, kind = name.rpartition(".")
        shape = shapes[name]
        if name.startswith(_LM_HEAD):
            weight = _vocabulary_part(weight, shape[0], rank)
        elif kind == "bias" and name.startswith("decoder.") and module.endswith(SUMMED):
            if rank != 0:  # the sum over the ranks must have the bias once
                weight = weight * 0
        elif len(weight) != shape[0]:  # cut by row, in each of the matrices that it joins
            segments = weight.split(_segment_sizes(whole_modules, module, kind, len(weight)))
            part_sizes = _segment_sizes(rank_modules, module, kind, shape[0])
            parts = [
                _rank_part(segment, size, rank, model.ranks)
                for segment, size in zip(segments, part_sizes, strict=True)
            ]
            weight = torch.cat(parts)
        elif weight.shape != shape:  # cut by column
            weight = _rank_part(weight.T, shape[1], rank, model.ranks).T.contiguous()
        yield name, weight

    if model.alibi:  # whose slopes depend on a head's index in the whole model
        yield "decoder.first_head", torch.tensor([rank * model.attentions[0].heads // model.ranks])


def _unquantized_modules(step: StepConfig, ranks: int) -> nn.Module:
    """The step's decoder and drafter, whose joined matrices still know their segments."""
    with torch.device("meta"):
        modules = nn.ModuleDict({"decoder": Decoder(replace(step.decoder, ranks=ranks), 1)})
        if step.drafter is not None:
            modules["drafter"] = step.drafter.split(ranks).build()
    return modules


def _rank_part(rows: Tensor, size: int, rank: int, ranks: int) -> Tensor:
    """This rank's `size` rows. With fewer key-value heads than ranks, neighbours get the same."""
    part_count = len(rows) // size
    return rows.split(size)[rank * part_count // ranks]


def _vocabulary_part(rows: Tensor, size: int, rank: int) -> Tensor:
    """This rank's `size` rows. The last rank's are padded with copies, whose logits are dropped."""
    return rows[torch.arange(rank * size, (rank + 1) * size).clamp(max=len(rows) - 1)]


def _segment_sizes(modules: nn.Module, module: str, kind: str, rows: int) -> list[int]:
    """The rows of each matrix that a weight joins, such as the queries', keys' and values'."""
    if kind == "convolution":  # it is over a recurrent layer's inputs, except the last: the gates
        return _segment_sizes(modules, f"{module}.inputs", "weight", rows)[:-1]
    return getattr(modules.get_submodule(module), "segments", [rows])
