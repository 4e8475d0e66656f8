"""Filling in a recipe's defaults, and working out the config of each graph to build."""

import math
from dataclasses import dataclass, replace

from redraft.backends import BackendChoice, gpu_lacks_bf16
from redraft.builder import option_checks, sizing
from redraft.builder.drafting.drafters import DRAFTERS
from redraft.builder.drafting.selection import select_drafter
from redraft.builder.drafting.speculative import BuildContext, SpeculativeConfig, TreeShape
from redraft.builder.memory import Graph, memory_budget
from redraft.builder.quantization.weight_format import choose_weight_format, quantized_decoder
from redraft.builder.sharding import check_ranks, with_ranks
from redraft.builder.tensorrt.limits import check_sizes
from redraft.builder.tensorrt.targets import choose_targets, copying_targets
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import OptionError
from redraft.format.recipe import DTYPES, Recipe
from redraft.format.tensors import Signature
from redraft.models.decoder import DecoderConfig
from redraft.models.delta_net import LONGEST_CHUNK
from redraft.plugins.lowering.lower_tensorrt_attention import TILE, attention_fuses
from redraft.plugins.ops.int8_cache import SCALES
from redraft.progress import Reporter
from redraft.step.config import StepConfig
from redraft.step.signature import declare
from redraft.step.step import Step

BLOCK_SIZE = 16  # tokens in a block of a paged cache
# TensorRT wants each address on a 256-byte boundary, and a prompt binds one row of the cache.
_CAPACITY_MULTIPLE = 128
# A draft model lags by two tokens after a run that was accepted whole, and takes them in one call.
_DRAFT_MODEL_NODES = 2
_PADDED_CHUNKS = 4  # a plan's rows, padded to one width, have room for this many chunks


@dataclass(frozen=True)
class _Defaults:
    tree: TreeShape
    prompt_chunk: int
    max_batch_size: int = 8


_FOR_GPU = _Defaults(tree=TreeShape(beams=8, draft_len=5, max_nodes=32), prompt_chunk=512)
_FOR_CPU = _Defaults(tree=TreeShape(beams=4, draft_len=4, max_nodes=16), prompt_chunk=128)


@dataclass(frozen=True)
class GraphConfig:
    """One graph to build: the model's step, as one rank runs it, or a draft model's."""

    checkpoint: Checkpoint
    step: StepConfig
    signature: Signature
    weight_bytes: int


@dataclass(frozen=True)
class ResolvedBuild:
    recipe: Recipe  # with its defaults filled in, as the manifest stores it
    drafter_kind: str
    speculative: SpeculativeConfig
    main: GraphConfig
    draft_model: GraphConfig | None


def resolve(
    recipe: Recipe, checkpoint: Checkpoint, choice: BackendChoice, reporter: Reporter
) -> ResolvedBuild:
    """Decide everything about the engine, and refuse bad options, before a file is written."""
    defaults = _FOR_GPU if choice.for_gpu else _FOR_CPU
    option_checks.refuse_unused_options(recipe, choice)
    option_checks.check_backend_support(recipe, choice, reporter)
    length = sizing.wanted_length(recipe.max_seq_len, checkpoint)
    dtype = _dtype(recipe.dtype, checkpoint, choice)

    drafter = select_drafter(recipe.drafter, checkpoint, reporter)
    context = BuildContext(
        recipe=recipe,
        checkpoint=checkpoint,
        source=drafter.source,
        default_tree=defaults.tree,
        max_seq_len=length.tokens,
        for_gpu=choice.for_gpu,
        reporter=reporter,
    )
    speculative = DRAFTERS[drafter.kind].configure(context)
    option_checks.check_draft_quantize(recipe.draft_quantize, speculative)
    drafter_limit = speculative.max_seq_len
    if recipe.max_seq_len is None and drafter_limit is not None and drafter_limit < length.tokens:
        length = sizing.Length(drafter_limit, "all that the drafter was made for")

    recipe = replace(
        _with_model_names(recipe, checkpoint),
        drafter=drafter.source.name if drafter.source else drafter.kind,
        backend=choice.backend,
        dtype=dtype,
        max_batch_size=recipe.max_batch_size or defaults.max_batch_size,
    )
    if speculative.chains:  # with no drafter, the recipe must not have a tree's options
        tree = speculative.tree
        recipe = replace(
            recipe, beams=tree.beams, draft_len=tree.draft_len, max_nodes=tree.max_nodes
        )
    # int8 saves a CPU a fifth of the drafting, and the bundled drafter is known to draft as well.
    if recipe.drafter == "bundled" and choice.traits.prefers_int8_drafter:
        recipe = replace(recipe, draft_quantize="int8")

    step = _main_step(recipe, checkpoint, speculative, choice, reporter)
    check_ranks(step, recipe.ranks)
    checkpoints = [checkpoint]
    steps = [with_ranks(step, recipe.ranks)]
    if speculative.draft_model:
        checkpoints.append(speculative.draft_model)
        steps.append(_draft_model_step(step, speculative.draft_model, recipe, choice, reporter))

    prompt_chunk = defaults.prompt_chunk
    if step.decoder.is_hybrid:
        prompt_chunk = min(prompt_chunk, LONGEST_CHUNK)

    def declare_graph(config: StepConfig) -> Graph:
        assert recipe.max_batch_size is not None
        shared_chunk = _shared_chunk(config, recipe.max_batch_size, prompt_chunk, choice)
        signature = declare(
            config, recipe.max_batch_size, prompt_chunk, step.draft_len, shared_chunk
        )
        return Graph(config, signature)

    def graphs_of(sized: Recipe) -> list[Graph]:
        return [declare_graph(config) for config in _with_caches(steps, sized, defaults, choice)]

    loaded_bytes = sum(
        _loaded_bytes(config, source, choice)
        for config, source in zip(steps, checkpoints, strict=True)
    )
    sizer = sizing.Sizer(recipe, graphs_of, memory_budget(recipe, choice, loaded_bytes), choice)
    recipe, size_summary = sizer.choose(length)

    main_graph, *draft_graphs = graphs_of(recipe)
    main = _graph_config(checkpoint, main_graph, choice)
    draft = None
    if speculative.draft_model:
        draft = _graph_config(speculative.draft_model, draft_graphs[0], choice)
    reporter.say(size_summary)
    _report_caveats(main, draft, choice, reporter)

    skippable = speculative.find_skippable()  # last, since it may run a slow calibration
    if skippable:
        decoder = replace(main.step.decoder, skippable=skippable)
        main = _graph_config(checkpoint, declare_graph(replace(main.step, decoder=decoder)), choice)
    recipe = replace(recipe, skip=",".join(skippable) or None)
    return ResolvedBuild(recipe, drafter.kind, speculative, main, draft)


def _graph_config(checkpoint: Checkpoint, graph: Graph, choice: BackendChoice) -> GraphConfig:
    if choice.traits.compiles_plan:
        check_sizes(graph.step, graph.signature)
    return GraphConfig(checkpoint, graph.step, graph.signature, _weight_bytes(graph.step))


def _weight_bytes(step: StepConfig) -> int:
    return sum(tensor.nbytes for tensor in Step(step).state_dict().values())


def _loaded_bytes(step: StepConfig, checkpoint: Checkpoint, choice: BackendChoice) -> int:
    """The most memory that the weights will take. The CPU kernels do not widen 16-bit ones."""
    stays_narrow = (
        choice.traits.compiles_cpu_kernels
        and step.dtype == "float32"
        and checkpoint.config.dtype in ("float16", "bfloat16")
        and not step.precisions
        and not checkpoint.lora
    )
    return _weight_bytes(step) // 2 if stays_narrow else _weight_bytes(step)


def _dtype(wanted: str | None, checkpoint: Checkpoint, choice: BackendChoice) -> str:
    """The engine's dtype: by default fp32 on a CPU, and 16 bits on a GPU where they will do."""
    overflows_fp16 = checkpoint.config.family.overflows_fp16
    if wanted is not None:
        if wanted not in choice.traits.dtypes:
            raise OptionError(
                f"{choice.traits.title} has no {wanted} kernels for a CPU. Use --dtype fp32, or "
                "--backend torch."
            )
        if wanted == "fp16" and overflows_fp16:
            raise OptionError(
                f"The activations of {checkpoint.source.name}'s family are too large for fp16. "
                "Use --dtype bf16 or fp32."
            )
        return wanted
    if not choice.for_gpu:
        return "fp32"
    if overflows_fp16:
        return "fp32" if gpu_lacks_bf16() else "bf16"
    return "fp16" if checkpoint.config.dtype == "float16" or gpu_lacks_bf16() else "bf16"


def _with_model_names(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """The recipe with the full names of the model and its LoRA, so that it can be built again."""
    model = checkpoint.source
    lora_name = None
    if checkpoint.lora and recipe.lora:
        lora_name = checkpoint.lora.source.name
    elif checkpoint.lora:  # the adapter was given as the model, and names its own base model
        model = checkpoint.lora.source
    return replace(recipe, model=model.name, revision=model.revision, lora=lora_name)


def _with_caches(
    steps: list[StepConfig], recipe: Recipe, defaults: _Defaults, choice: BackendChoice
) -> list[StepConfig]:
    """The model's step and any draft model's, with caches of the sizes that the recipe gives."""
    assert recipe.max_seq_len is not None
    capacity = _capacity(recipe.max_seq_len, steps[0], defaults)
    block_size = _block_size(recipe, steps[0].decoder, choice)
    main, *drafts = (replace(step, capacity=capacity, block_size=block_size) for step in steps)
    return [replace(main, cache_blocks=sizing.cache_blocks(recipe, main)), *drafts]


def _capacity(max_seq_len: int, step: StepConfig, defaults: _Defaults) -> int:
    """The slots in a row of the cache: the longest text, and what a call may write past it."""
    # A draft model pads its last tokens, so the reserve has room for a draft and for that.
    reserve = max(defaults.prompt_chunk, step.max_nodes, step.draft_len + 2)
    return math.ceil((max_seq_len + reserve) / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE


def _main_step(
    recipe: Recipe,
    checkpoint: Checkpoint,
    speculative: SpeculativeConfig,
    choice: BackendChoice,
    reporter: Reporter,
) -> StepConfig:
    """The model's step, before it is split over ranks and before its cache is sized."""
    weight_format = choose_weight_format(recipe.quantize, checkpoint, choice.traits)
    decoder = quantized_decoder(
        checkpoint, weight_format, recipe, choice, reporter, ranks=recipe.ranks
    )
    if recipe.kv_dtype:
        decoder = _with_int8_cache(decoder)
    return StepConfig(
        decoder=decoder,
        drafter=speculative.graph_drafter,
        beams=speculative.tree.beams,
        draft_len=speculative.tree.draft_len,
        max_nodes=speculative.tree.max_nodes,
        chains=speculative.chains,
        likely_tokens=speculative.likely_tokens,
        capacity=_CAPACITY_MULTIPLE,  # `_with_caches` replaces these two
        block_size=BLOCK_SIZE,
        dtype=DTYPES[str(recipe.dtype)],
        quantize=weight_format.precision,
        int4_block=weight_format.int4_block,
        quantize_head=weight_format.quantize_lm_head,
        int8_drafter=bool(speculative.graph_drafter and recipe.draft_quantize),
        narrow_scales=choice.traits.compiles_cpu_kernels,
        signed_scales=not choice.traits.needs_positive_scales,
        snapshots=_snapshots(recipe) if decoder.is_hybrid else 0,
    )


def _snapshots(recipe: Recipe) -> int:
    """Two for each chat, before and after its last answer, and one for a shared system prompt."""
    assert recipe.max_batch_size is not None
    return 2 * recipe.max_batch_size + 1


def _draft_model_step(
    main_step: StepConfig,
    draft_model: Checkpoint,
    recipe: Recipe,
    choice: BackendChoice,
    reporter: Reporter,
) -> StepConfig:
    """A draft model's step. Its cache is always linear, and it runs whole on the first rank."""
    precision = recipe.draft_quantize or recipe.quantize
    weight_format = choose_weight_format(precision, draft_model, choice.traits)
    decoder = quantized_decoder(draft_model, weight_format, recipe, choice, reporter, ranks=1)
    return replace(
        main_step,
        decoder=replace(decoder, vocab_size=main_step.decoder.vocab_size),
        beams=1,
        draft_len=0,
        max_nodes=_DRAFT_MODEL_NODES,
        chains=0,
        snapshots=0,
        quantize=weight_format.precision,
        int4_block=weight_format.int4_block,
        quantize_head=weight_format.quantize_lm_head,
    )


def _shared_chunk(
    step: StepConfig, max_batch_size: int, prompt_chunk: int, choice: BackendChoice
) -> int:
    """The most tokens of one prompt in a call that has other requests too.

    A plan's memory has room for every row at that size, unless it reads a pool in place.
    """
    reads_pool_in_place = step.cache_blocks > 0 and step.block_size == TILE
    if not choice.traits.compiles_plan or (reads_pool_in_place and not step.decoder.is_hybrid):
        return prompt_chunk
    return min(max(_PADDED_CHUNKS * prompt_chunk // max_batch_size, 1), prompt_chunk)


def _with_int8_cache(decoder: DecoderConfig) -> DecoderConfig:
    if any(attention.head_size % SCALES for attention in decoder.attentions):
        raise OptionError(f"--kv-dtype needs a head size that is a multiple of {SCALES}. Drop it.")
    return decoder.varied(lambda index: {"int8_cache": True})


def _block_size(recipe: Recipe, decoder: DecoderConfig, choice: BackendChoice) -> int:
    """The tokens in a block. A plan that reads the pool in place does so by attention's tiles."""
    targets = choose_targets(recipe, choice)
    dtype = DTYPES[str(recipe.dtype)]
    reads_pool_in_place = (
        choice.traits.compiles_plan
        and recipe.kv_cache == "paged"
        and not recipe.kv_dtype
        and not copying_targets(targets)
        and any(attention_fuses(dtype, attention.head_size) for attention in decoder.attentions)
    )
    return TILE if reads_pool_in_place else BLOCK_SIZE


def _report_caveats(
    main: GraphConfig, draft: GraphConfig | None, choice: BackendChoice, reporter: Reporter
) -> None:
    graphs = [main, draft] if draft else [main]
    for graph in graphs:
        option_checks.warn_of_slow_int4(graph.step, graph.checkpoint, choice, reporter)
        for warning in graph.checkpoint.config.warnings:
            reporter.say(warning)
