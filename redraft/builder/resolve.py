"""Filling in a recipe's defaults, and refusing the options that do not go together."""

from dataclasses import dataclass, replace

from redraft.backends import Choice, gpu_lacks_bf16
from redraft.builder.signature import declare
from redraft.errors import OptionError
from redraft.models.checkpoint import Checkpoint
from redraft.models.drafter_files import StoredDrafter, bundled_for
from redraft.models.hub import locate
from redraft.models.step import StepConfig
from redraft.progress import Reporter
from redraft.recipe import DTYPES, LIMITS, Recipe
from redraft.tensors import Signature

# TensorRT wants each address on a 256-byte boundary, and a prompt binds one row of the cache.
_CAPACITY_MULTIPLE = 128
_CHAINS_BESIDE_A_DRAFTER = 2


@dataclass(frozen=True)
class _Defaults:
    max_seq_len: int
    beams: int
    draft_len: int
    max_nodes: int
    prompt_chunk: int
    max_batch_size: int = 8


_FOR_GPU = _Defaults(max_seq_len=4096, beams=8, draft_len=5, max_nodes=32, prompt_chunk=512)
_FOR_CPU = _Defaults(max_seq_len=2048, beams=4, draft_len=4, max_nodes=16, prompt_chunk=128)


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    drafter: StoredDrafter | None
    step: StepConfig
    signature: Signature


def resolve(recipe: Recipe, checkpoint: Checkpoint, choice: Choice, reporter: Reporter) -> Resolved:
    defaults = _FOR_GPU if choice.for_gpu else _FOR_CPU
    if recipe.keep_onnx and choice.backend == "torch":
        raise OptionError("The torch back end makes no ONNX graph. Drop --keep-onnx.")
    longest = checkpoint.config.max_positions
    max_seq_len = recipe.max_seq_len or min(defaults.max_seq_len, longest)
    if max_seq_len > longest:
        raise OptionError(
            f"max_seq_len is {max_seq_len}, but {checkpoint.source.name} was made for {longest} "
            "positions (max_position_embeddings). Lower --max-seq-len."
        )
    dtype = _dtype(recipe.dtype, checkpoint, choice)
    drafter = _drafter(recipe.drafter, checkpoint, reporter)
    drafts = recipe.drafter != "none"
    beams, draft_len, max_nodes = _tree_shape(recipe, drafter, defaults)
    trained = drafter.provenance.trained_depth if drafter else None
    if recipe.draft_len and isinstance(trained, int) and draft_len > trained:
        reporter.say(
            f"Warning: the drafter was trained {trained} tokens deep, and guesses worse below."
        )
    max_batch_size = recipe.max_batch_size or defaults.max_batch_size
    reserve = max(defaults.prompt_chunk, max_nodes)
    step = StepConfig(
        decoder=checkpoint.config.decoder,
        drafter=drafter.config if drafter else None,
        beams=beams,
        draft_len=draft_len,
        max_nodes=max_nodes,
        chains=_CHAINS_BESIDE_A_DRAFTER if drafter else beams * drafts,
        capacity=-(-(max_seq_len + reserve) // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE,
        dtype=DTYPES[dtype],
        quantize=recipe.quantize,
    )
    recipe = replace(
        recipe,
        model=checkpoint.source.name,
        revision=checkpoint.source.revision,
        drafter=drafter.source.name if drafter else "ngram" if drafts else "none",
        backend=choice.backend,
        dtype=dtype,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
    )
    if drafts:
        recipe = replace(recipe, beams=beams, draft_len=draft_len, max_nodes=max_nodes)
    return Resolved(recipe, drafter, step, declare(step, max_batch_size, defaults.prompt_chunk))


def _dtype(wanted: str | None, checkpoint: Checkpoint, choice: Choice) -> str:
    if wanted == "bf16" and choice.backend == "onnxruntime":
        raise OptionError(
            "ONNX Runtime has no bf16 kernels for a CPU. Use --dtype fp32, or --backend torch."
        )
    own = "fp16" if checkpoint.config.dtype == "float16" or gpu_lacks_bf16() else "bf16"
    return wanted or (own if choice.for_gpu else "fp32")


def _drafter(spec: str, checkpoint: Checkpoint, reporter: Reporter) -> StoredDrafter | None:
    if spec in ("none", "ngram"):
        return None
    if spec == "self":
        raise OptionError(
            "--drafter self is not implemented. Use auto, ngram, none or a ReDrafter."
        )
    drafter = bundled_for(checkpoint) if spec == "auto" else StoredDrafter(locate(spec))
    if drafter is None:
        reporter.say(
            "Drafter: ngram, since no ReDrafter is bundled for this model. "
            "`redraft train` makes one."
        )
        return None
    drafter.check_fits(checkpoint)
    made_for = drafter.provenance
    if made_for.base_fingerprint not in (None, checkpoint.fingerprint):
        reporter.say(
            f"Warning: the drafter was trained for other weights ({made_for.base_model}). "
            "The text will be right, but it may come slowly."
        )
    reporter.say(f"Drafter: {'the bundled ReDrafter' if spec == 'auto' else drafter.source.name}")
    return drafter


def _tree_shape(
    recipe: Recipe, drafter: StoredDrafter | None, defaults: _Defaults
) -> tuple[int, int, int]:
    if recipe.drafter == "none":
        for name in ("beams", "draft_len", "max_nodes"):
            if getattr(recipe, name) is not None:
                raise OptionError(
                    f"--{name.replace('_', '-')} shapes the draft, but this engine has no drafter. "
                    "Drop it, or drop --drafter none."
                )
        return 1, 0, 1
    guesses = drafter.config.draft_vocab_size if drafter else LIMITS["beams"]
    beams = recipe.beams or min(defaults.beams, guesses)
    draft_len = recipe.draft_len or defaults.draft_len
    full_tree = 1 + beams * draft_len
    if beams > guesses:
        raise OptionError(f"--beams is {beams}, but the drafter knows {guesses} tokens. Lower it.")
    if recipe.max_nodes is not None and recipe.max_nodes > full_tree:
        raise OptionError(
            f"--max-nodes is {recipe.max_nodes}, but {beams} beams of {draft_len} tokens give at "
            f"most {full_tree} nodes. Lower it, or raise --beams or --draft-len."
        )
    return beams, draft_len, recipe.max_nodes or min(defaults.max_nodes, full_tree)
