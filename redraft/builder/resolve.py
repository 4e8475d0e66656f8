"""Filling in a recipe's defaults, and refusing the options that do not go together."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from redraft.backends import STANDARD, BackendChoice, gpu_lacks_bf16
from redraft.builder.drafting.bundled import choose_bundled
from redraft.builder.drafting.drafters import DRAFTERS
from redraft.builder.drafting.published import suggestion
from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.builder.quantization.published_forms import Target, with_published_forms
from redraft.builder.quantization.sensitive import with_sensitive_in_int8
from redraft.builder.sharding import check_ranks, over_ranks
from redraft.builder.tensorrt.limits import check_sizes
from redraft.builder.tensorrt.targets import choose_targets, copying_targets, have_fp8
from redraft.checkpoints.checkpoint import Checkpoint, read_config
from redraft.checkpoints.drafters.head_keys import relative_kind, relative_refusal
from redraft.checkpoints.hub import Source, locate
from redraft.errors import CheckpointError, OptionError
from redraft.format.recipe import DTYPES, PLAN_OPTIONS, Recipe
from redraft.format.tensors import Signature, lookahead
from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.delta_net import LONGEST_CHUNK
from redraft.models.quantization import matrices_of, width_off_block
from redraft.plugins.int8_cache import SCALES
from redraft.plugins.lowering.lower_quantized import TENSORRT_BLOCKS
from redraft.plugins.lowering.lower_tensorrt_attention import TILE, attention_fuses
from redraft.plugins.quantized import BLOCK
from redraft.progress import Reporter
from redraft.step.config import StepConfig
from redraft.step.signature import declare
from redraft.step.step import Step

BLOCK_SIZE = 16  # tokens in a block of a paged cache
# TensorRT wants each address on a 256-byte boundary, and a prompt binds one row of the cache.
_CAPACITY_MULTIPLE = 128
# A draft model lags by two tokens after a run that was accepted whole, and takes them in one call.
_DRAFT_MODEL_NODES = 2


@dataclass(frozen=True)
class _Defaults:
    max_seq_len: int
    tree: TreeShape
    prompt_chunk: int
    max_batch_size: int = 8


_FOR_GPU = _Defaults(max_seq_len=4096, tree=TreeShape(8, 5, 32), prompt_chunk=512)
_FOR_CPU = _Defaults(max_seq_len=2048, tree=TreeShape(4, 4, 16), prompt_chunk=128)


@dataclass(frozen=True)
class Graph:
    checkpoint: Checkpoint
    step: StepConfig
    signature: Signature
    weight_bytes: int


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    drafter_kind: str
    speculative: SpeculativeConfig
    main: Graph
    draft_model: Graph | None


def resolve(
    recipe: Recipe, checkpoint: Checkpoint, choice: BackendChoice, reporter: Reporter
) -> Resolved:
    defaults = _FOR_GPU if choice.for_gpu else _FOR_CPU
    _refuse_strays(recipe, choice)
    _check_kernels(recipe, choice, reporter)
    quantized = _quantized_form(recipe.quantize, checkpoint, choice.backend)
    longest = checkpoint.config.max_positions
    max_seq_len = recipe.max_seq_len or min(defaults.max_seq_len, longest)
    if max_seq_len > longest:
        raise OptionError(
            f"max_seq_len is {max_seq_len}, but {checkpoint.source.name} was made for {longest} "
            "positions (max_position_embeddings). Lower --max-seq-len."
        )
    dtype = _dtype(recipe.dtype, checkpoint, choice)
    kind, source = _find_drafter(recipe.drafter, checkpoint, reporter)
    speculative = DRAFTERS[kind].configure(
        BuildContext(
            recipe, checkpoint, source, defaults.tree, max_seq_len, choice.for_gpu, reporter
        )
    )
    _check_draft_quantize(recipe.draft_quantize, speculative)
    # int8 saves a CPU a fifth of the drafting, and the bundled drafter is known to draft as well.
    if source and source.name == "bundled" and choice.backend == "onnxruntime":
        recipe = replace(recipe, draft_quantize="int8")
    adapter = checkpoint.lora.source if checkpoint.lora else None
    named = adapter if adapter and not recipe.lora else checkpoint.source
    recipe = replace(
        recipe,
        model=named.name,
        revision=named.revision,
        lora=adapter.name if adapter and recipe.lora else None,
        drafter=source.name if source else kind,
        backend=choice.backend,
        dtype=dtype,
        max_batch_size=recipe.max_batch_size or defaults.max_batch_size,
        max_seq_len=max_seq_len,
        **(speculative.tree._asdict() if speculative.chains else {}),
    )
    # A draft model pads its last tokens, so the reserve has room for a draft and for that.
    reserve = max(defaults.prompt_chunk, speculative.tree.max_nodes, speculative.tree.draft_len + 2)
    is_hybrid = checkpoint.config.decoder.is_hybrid
    chunk = min(defaults.prompt_chunk, LONGEST_CHUNK) if is_hybrid else defaults.prompt_chunk
    decoder = _decoder(checkpoint, recipe, quantized, choice, reporter)
    step = StepConfig(
        decoder=decoder,
        drafter=speculative.graph_drafter,
        **speculative.tree._asdict(),
        chains=speculative.chains,
        capacity=-(-(max_seq_len + reserve) // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE,
        block_size=_block_size(recipe, decoder, choice),
        dtype=DTYPES[dtype],
        int8_drafter=bool(speculative.graph_drafter and recipe.draft_quantize),
        **quantized._asdict(),
    )

    def graph(checkpoint: Checkpoint, config: StepConfig) -> Graph:
        assert recipe.max_batch_size is not None
        sizes = (recipe.max_batch_size, chunk, step.draft_len)
        weight_bytes = sum(tensor.nbytes for tensor in Step(config).state_dict().values())
        signature = declare(config, *sizes)
        if choice.backend == "tensorrt":
            check_sizes(config, signature)
        return Graph(checkpoint, config, signature, weight_bytes)

    check_ranks(step, recipe.ranks)
    split = over_ranks(step, recipe.ranks)
    main = graph(checkpoint, replace(split, cache_blocks=_cache_blocks(recipe, split)))
    draft = (
        graph(
            speculative.draft_model,
            _draft_step(step, speculative.draft_model, recipe, choice, reporter),
        )
        if speculative.draft_model
        else None
    )
    if is_hybrid and main.step.cache_blocks:
        reporter.say("Prefixes are not shared: blocks do not hold this model's recurrent states.")
    for each in filter(None, (main, draft)):
        _say_if_int4_lacks_kernels(each, choice, reporter)
        for warning in each.checkpoint.config.warnings:
            reporter.say(warning)
    shape = replace(split.decoder, skippable=speculative.skippable())  # last, since it may be slow
    if shape.skippable:
        main = graph(checkpoint, replace(main.step, decoder=shape))
    return Resolved(
        replace(recipe, skip=",".join(shape.skippable) or None), kind, speculative, main, draft
    )


def _refuse_strays(recipe: Recipe, choice: BackendChoice) -> None:
    """Refuse each option that nothing in this build would read."""
    is_plan, is_paged = choice.backend == "tensorrt", recipe.kv_cache == "paged"
    read_if = {
        "keep_onnx": (choice.backend != "torch", "a back end that makes an ONNX graph"),
        "skip": (recipe.drafter == "self", "--drafter self"),
        **dict.fromkeys(("cache_memory", "kv_dtype"), (is_paged, "--kv-cache paged")),
        **dict.fromkeys(PLAN_OPTIONS, (is_plan, "--backend tensorrt")),
    }
    for name, (is_read, reader) in read_if.items():
        if not is_read and (value := getattr(recipe, name)) is not None and value is not False:
            raise OptionError(f"--{name.replace('_', '-')} is for {reader}. Use that, or drop it.")


def _check_draft_quantize(precision: str | None, speculative: SpeculativeConfig) -> None:
    if precision is None or speculative.draft_model:
        return
    if speculative.graph_drafter is None:
        raise OptionError(
            "--draft-quantize is for a draft model, a ReDrafter or a head. Give one as --drafter, "
            "or drop it."
        )
    if precision != "int8":
        raise OptionError(
            f"--draft-quantize {precision} is for a draft model. A ReDrafter or a head takes int8."
        )
    with torch.device("meta"):
        matrices = matrices_of(speculative.graph_drafter.build()).values()
    if all(matrix.in_features % BLOCK for matrix in matrices):
        raise OptionError(
            f"--draft-quantize needs a drafter whose width is a multiple of {BLOCK}. Drop it."
        )


def _check_kernels(recipe: Recipe, choice: BackendChoice, reporter: Reporter) -> None:
    if recipe.fp8_flag and choice.backend == "onnxruntime":
        raise OptionError(
            f"ONNX Runtime has no fp8 kernels for a CPU. Drop {recipe.fp8_flag} for int8, which "
            "is as small, or use --backend tensorrt or torch."
        )
    if recipe.ranks > 1 and choice.backend == "onnxruntime":
        raise OptionError(
            "ONNX Runtime has no collectives for a CPU. Drop --tp-size, or use --backend torch "
            "or tensorrt."
        )
    if choice.library == STANDARD and "int8" in (recipe.quantize, recipe.draft_quantize):
        reporter.say(
            "Standard TensorRT documents no kernel for int8 weights alone, so this plan may be "
            "slower than an unquantized one. It has kernels for int4, and from sm_89 for fp8."
        )


def _say_if_int4_lacks_kernels(graph: Graph, choice: BackendChoice, reporter: Reporter) -> None:
    is_int4_plan = choice.backend == "tensorrt" and graph.step.quantize == "int4"
    if is_int4_plan and graph.step.int4_block not in TENSORRT_BLOCKS:
        reporter.say(
            f"TensorRT's int4 kernels are for widths that are multiples of {min(TENSORRT_BLOCKS)}. "
            f"{graph.checkpoint.source.name} has another, so its plan may be slow."
        )


class _Form(NamedTuple):
    quantize: str | None
    int4_block: int = BLOCK
    quantize_head: bool = True


def _quantized_form(precision: str | None, checkpoint: Checkpoint, backend: str) -> _Form:
    """TensorRT has kernels neither for the smallest int4 block nor for an int8 head."""
    if backend != "tensorrt" or precision in (None, "int8"):
        return _Form(precision)
    if precision == "fp8":
        return _Form(precision, quantize_head=False)
    with torch.device("meta"):
        decoder = Decoder(checkpoint.config.decoder, 1)
    for block in TENSORRT_BLOCKS:
        if not width_off_block(decoder, block):
            return _Form(precision, block, quantize_head=False)
    return _Form(precision)


def _dtype(wanted: str | None, checkpoint: Checkpoint, choice: BackendChoice) -> str:
    if wanted == "bf16" and choice.backend == "onnxruntime":
        raise OptionError(
            "ONNX Runtime has no bf16 kernels for a CPU. Use --dtype fp32, or --backend torch."
        )
    own = "fp16" if checkpoint.config.dtype == "float16" or gpu_lacks_bf16() else "bf16"
    if checkpoint.config.family.overflows_fp16:
        if wanted == "fp16":
            raise OptionError(
                f"The activations of {checkpoint.source.name}'s family are too large for fp16. "
                "Use --dtype bf16 or fp32."
            )
        own = "fp32" if gpu_lacks_bf16() else "bf16"
    return wanted or (own if choice.for_gpu else "fp32")


def _find_drafter(
    spec: str, checkpoint: Checkpoint, reporter: Reporter
) -> tuple[str, Source | None]:
    if spec in DRAFTERS and DRAFTERS[spec].claims is None:
        return spec, None
    if spec not in ("auto", "bundled"):
        source = locate(spec)
        raw = read_config(source)
        if relative := relative_kind(raw):
            raise relative_refusal(source.name, relative)
        for name, kind in DRAFTERS.items():
            if kind.claims and kind.claims(raw):
                reporter.say(f"Drafter: {source.name}")
                return name, source
        raise CheckpointError(
            f"{source.name} has model_type {raw.get('model_type')!r}, so it is not a ReDrafter, "
            "an EAGLE-3 or DFlash head, nor a model of a family that redraft builds. "
            "Give another --drafter."
        )
    if bundled := choose_bundled(checkpoint, reporter, insist=spec == "bundled"):
        return "redrafter", bundled
    reporter.say(
        "Drafter: ngram, since no ReDrafter is bundled for this model. `redraft train` makes one."
    )
    if hint := suggestion(checkpoint.source.name):
        reporter.say(hint)
    return "ngram", None


def _decoder(
    checkpoint: Checkpoint, recipe: Recipe, usual: _Form, choice: BackendChoice, reporter: Reporter
) -> DecoderConfig:
    """The model, with how its matrices and its cache are stored."""
    dtype = getattr(torch, DTYPES[str(recipe.dtype)])
    has_fp8 = have_fp8(choose_targets(recipe, choice))
    target = Target(choice.backend, dtype, usual.quantize, has_fp8, recipe.ranks)
    model = with_published_forms(checkpoint, target, reporter)
    # TensorRT has no kernel for int8 weights alone, so there they would be the slow ones.
    if usual.quantize == "int4" and choice.backend != "tensorrt" and not checkpoint.quantized:
        model = with_sensitive_in_int8(model, usual.int4_block, dtype)
    if not recipe.kv_dtype:
        return model
    if any(attention.head_size % SCALES for attention in model.attentions):
        raise OptionError(f"--kv-dtype needs a head size that is a multiple of {SCALES}. Drop it.")
    return model.varied(lambda index: {"int8_cache": True})


def _draft_step(
    step: StepConfig, model: Checkpoint, recipe: Recipe, choice: BackendChoice, reporter: Reporter
) -> StepConfig:
    """Its cache is always linear, and it runs whole on the first rank."""
    quantized = _quantized_form(recipe.draft_quantize or recipe.quantize, model, recipe.backend)
    decoder = _decoder(
        model, replace(recipe, kv_dtype=None, tp_size=None), quantized, choice, reporter
    )
    return replace(
        step,
        decoder=replace(decoder, vocab_size=step.decoder.vocab_size),
        **TreeShape(beams=1, draft_len=0, max_nodes=_DRAFT_MODEL_NODES)._asdict(),
        chains=0,
        **quantized._asdict(),
    )


def _block_size(recipe: Recipe, decoder: DecoderConfig, choice: BackendChoice) -> int:
    """A plan that reads the pool in place reads whole tiles, so there a block is a tile."""
    targets = choose_targets(recipe, choice)
    if recipe.kv_cache != "paged" or recipe.kv_dtype or not targets or copying_targets(targets):
        return BLOCK_SIZE
    dtype = DTYPES[str(recipe.dtype)]
    fuses = any(attention_fuses(dtype, each.head_size) for each in decoder.attentions)
    return TILE if fuses else BLOCK_SIZE


def _cache_blocks(recipe: Recipe, step: StepConfig) -> int:
    """With no budget, a paged cache has room for a full batch at full length."""
    if recipe.kv_cache != "paged":
        return 0
    assert recipe.max_seq_len is not None and recipe.max_batch_size is not None
    longest = math.ceil(
        (recipe.max_seq_len + lookahead(step.max_nodes, step.draft_len)) / step.block_size
    )
    if recipe.cache_memory is None:
        return 1 + longest * recipe.max_batch_size
    block = step.block_size * step.token_bytes
    if (blocks := int(recipe.cache_memory * 1e9 / block)) < 1 + longest:
        needed = 1.01 * (1 + longest) * block / 1e9  # so that it is not rounded down
        raise OptionError(
            f"--cache-memory is {recipe.cache_memory:g} GB, but a request of {recipe.max_seq_len} "
            f"tokens needs {needed:.3g}. Raise it, or lower --max-seq-len."
        )
    return blocks
