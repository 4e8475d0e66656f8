"""What an engine is built from, and how."""

import shlex
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated

from redraft.backends import TRAITS
from redraft.checks import Flag, integers, numbers, one_of, strings, validate_fields

BACKENDS = ("auto", *TRAITS)
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
PRECISIONS = ("int8", "int4", "fp8")
PLAN_OPTIONS = ("gpu_targets", "opt_level", "workspace")  # only TensorRT reads these
KV_CACHES = ("linear", "paged")
# The tree logic compares all pairs of candidates, and a draft is unrolled in the graph.
MAX_BEAMS = 64
_MAX_DRAFT_LEN = 16
_MAX_NODES = 256
MAX_RANKS = 64
MAX_GIGABYTES = 1024
REVISION_HELP = "The hub model's branch, tag or commit."

_NAME = strings("a name or a path")
_ITEMS = strings("a string, with commas between its items")
_DTYPE = one_of(DTYPES, aliases={torch_name: name for name, torch_name in DTYPES.items()})
_GIGABYTES = numbers(0, MAX_GIGABYTES, above=True, metavar="GB")


@dataclass(frozen=True)
class Recipe:
    """The arguments of a build. None asks for the default; a manifest holds what was chosen."""

    model: Annotated[str, _NAME]
    revision: Annotated[str | None, _NAME, REVISION_HELP] = None
    lora: Annotated[
        str | None, strings("a name or a path", metavar="DIR"), "A PEFT LoRA adapter to merge in."
    ] = None
    drafter: Annotated[
        str,
        strings("a name or a path", metavar="SPEC"),
        "auto (the model's MTP head or a bundled ReDrafter, else ngram), mtp, bundled, ngram, "
        "self, none, or the folder or hub name of a ReDrafter, an EAGLE-3 or DFlash head, a "
        "Gemma 4 assistant, or a draft model.",
    ] = "auto"
    backend: Annotated[str, one_of(BACKENDS), "auto takes the fastest that runs here."] = "auto"
    dtype: Annotated[str | None, _DTYPE, "Default: fp32 (CPU), 16 bits (GPU)."] = None
    quantize: Annotated[str | None, one_of(PRECISIONS), "Store the weights in 8 or 4 bits."] = None
    kv_cache: Annotated[
        str | None, one_of(KV_CACHES), "Default: linear, or paged to fit the default context."
    ] = None
    keep_onnx: Annotated[Flag, "Keep model.onnx beside a plan."] = False
    max_batch_size: Annotated[int | None, integers(1, 256), "Requests at once. Default: 8."] = None
    max_seq_len: Annotated[
        int | None, integers(2), "Prompt and answer together. Default: what fits, up to 32768."
    ] = None
    beams: Annotated[
        int | None, integers(1, MAX_BEAMS), "Beams in a draft. Default: 4 (CPU), 8 (GPU)."
    ] = None
    draft_len: Annotated[
        int | None, integers(1, _MAX_DRAFT_LEN), "Tokens in a beam. Default: 4 to 10, by drafter."
    ] = None
    max_nodes: Annotated[
        int | None, integers(1, _MAX_NODES), "The largest tree. Default: 16 (CPU), 32 (GPU)."
    ] = None
    skip: Annotated[
        str | None, _ITEMS, "For --drafter self, as 7,attention.8,mlp.3-5. Default: calibrated."
    ] = None
    draft_quantize: Annotated[
        str | None,
        one_of(PRECISIONS),
        "For the drafter. Default: as --quantize; int8 for the bundled one on ONNX Runtime.",
    ] = None
    cache_memory: Annotated[
        float | None,
        _GIGABYTES,
        "The size of a paged cache. Default: what fits, up to a full batch.",
    ] = None
    gpu_targets: Annotated[
        str | None, _ITEMS, "A plan's GPUs, as sm_86,sm_89. Default: this one, or sm_89 and later."
    ] = None
    opt_level: Annotated[
        int | None, integers(0, 5), "How long TensorRT looks for fast kernels, 0 to 5. Default: 3."
    ] = None
    workspace: Annotated[
        float | None, _GIGABYTES, "The scratch memory that a plan's layers may use."
    ] = None
    kv_dtype: Annotated[
        str | None, one_of(("int8",)), "Store a paged cache in 8 bits. Default: as --dtype."
    ] = None
    tp_size: Annotated[
        int | None, integers(1, MAX_RANKS), "Split the model over this many devices. Default: 1."
    ] = None

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def ranks(self) -> int:
        return self.tp_size or 1

    @property
    def targets(self) -> list[str]:
        """The names in `gpu_targets`, once each."""
        items = self.gpu_targets.split(",") if self.gpu_targets else []
        return list(dict.fromkeys(item.strip() for item in items))

    @property
    def fp8_flag(self) -> str | None:
        """The option that asks for fp8, as it is typed, if one does."""
        if self.quantize == "fp8":
            return "--quantize fp8"
        if self.draft_quantize == "fp8":
            return "--draft-quantize fp8"
        return None

    def given(self) -> dict[str, object]:
        """The options that are not at their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def command(self, out: Path) -> str:
        """The command line that builds this recipe."""
        options = asdict(self)
        words = ["redraft", "build", options.pop("model"), "--out", str(out)]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, str(value)]
        return shlex.join(words)
