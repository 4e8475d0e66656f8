"""manifest.json: all that the runtime knows about an engine."""

import json
import zlib
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from redraft.errors import EngineError
from redraft.format.checksums import size_and_crc32
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature, lookahead
from redraft.format.upgrades import upgrade
from redraft.jsonfile import read_object

FORMAT_VERSION = 3
MANIFEST, GRAPH, GRAPH_DATA, PLAN = "manifest.json", "model.onnx", "model.onnx.data", "model.plan"
KERNELS = "model.kernels.json"
WEIGHT_SHARDS = "weights-*.safetensors"
DRAFT_FOLDER = "draft/"
# These two are written at run time, and so are not in the manifest.
RUNTIME_CACHE, SELF_CHECK = "model.runtime-cache", "model.self-check.json"
TOKENIZER, CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_RANK = "rank-"


def rank_prefix(rank: int, ranks: int) -> str:
    return f"{_RANK}{rank}/" if ranks > 1 else ""


class FileRecord(NamedTuple):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        return cls(*size_and_crc32(path))


@dataclass(frozen=True)
class GraphRecord:
    step: dict[str, Any]
    signature: Signature
    weight_bytes: int


@dataclass(frozen=True)
class Manifest:
    recipe: Recipe
    model_fingerprint: str
    step: dict[str, Any]  # the StepConfig
    end_tokens: list[int]
    signature: Signature
    weight_bytes: int  # on one rank, which `signature` is of too
    drafter_kind: str
    draft_graph: GraphRecord | None  # a draft model's
    libraries: dict[str, str]  # the versions that built it, redraft's own among them
    gpu_targets: list[str]
    files: dict[str, FileRecord]
    # The checkpoint's sampling keys. None if the engine was built before they were stored.
    generation_config: dict[str, Any] | None = None
    narrowed_bytes: int = 0  # of the weights that one token reads, saved by 16-bit matrices
    proved_on: str | None = None  # the GPU on which a plan gave the torch step's results
    prefix: str = ""  # of the names of the graph's files
    format_version: int = FORMAT_VERSION

    @property
    def draft_model(self) -> "Manifest | None":
        """This manifest, with the draft model's graph in the place of the model's."""
        if self.draft_graph is None:
            return None
        return replace(self, **vars(self.draft_graph), draft_graph=None, prefix=DRAFT_FOLDER)

    @property
    def ranks(self) -> int:
        return self.step["decoder"].get("ranks", 1)

    def of_rank(self, rank: int) -> "Manifest":
        """With only the files that this rank reads. A draft model is the first rank's."""
        own = rank_prefix(rank, self.ranks)
        others = (_RANK, DRAFT_FOLDER) if rank else (_RANK,)
        files = {
            name: record
            for name, record in self.files.items()
            if name.startswith(own) or not name.startswith(others)
        }
        return replace(
            self, prefix=own, files=files, draft_graph=None if rank else self.draft_graph
        )

    @property
    def max_batch_size(self) -> int:
        return self.signature.profiles["generation"]["batch"].max

    @property
    def cache_blocks(self) -> int:
        return self.step["cache_blocks"]

    @property
    def block_size(self) -> int:
        return self.step["block_size"]

    @property
    def prompt_chunk(self) -> int:
        return self.signature.profiles["prompt"]["width"].max

    @property
    def lookahead(self) -> int:
        return lookahead(self.max_nodes, self.draft_len)

    @property
    def vocab_size(self) -> int:
        return self.step["decoder"]["vocab_size"]

    @property
    def max_seq_len(self) -> int:
        assert self.recipe.max_seq_len is not None
        return self.recipe.max_seq_len

    @property
    def max_nodes(self) -> int:
        return self.step["max_nodes"]

    @property
    def draft_len(self) -> int:
        return self.step["draft_len"]

    @property
    def chains(self) -> int:
        return self.step["chains"]

    @property
    def reads_next_token(self) -> bool:
        """Whether the drafter's cache, at each token, depends on the token after it too."""
        return any(spec.name == "next_tokens" for spec in self.signature.inputs)

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers have a state, which holds only the end of a text."""
        return any(spec.role == "state" for spec in self.signature.inputs)

    @property
    def zeroes_overflows(self) -> bool:
        """Whether keys and values that are not finite are cached as zeros, as in a pool that every
        request reads in place. Only the logits of the call that wrote them then show it."""
        return any("packed_nodes" in spec.axes for spec in self.signature.outputs)

    def write(self, folder: Path) -> None:
        content = {"format_version": self.format_version, **asdict(self)}
        text = json.dumps({**content, "checksum": _checksum(content)}, indent=1)
        (folder / MANIFEST).write_text(text + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise EngineError(
                f"{folder} is not an engine: it has no {MANIFEST}. Check the path, "
                "or make an engine with `redraft build MODEL --out DIR`."
            )
        content = read_object(path, EngineError, _BUILD_ANEW)
        version, checksum = content.get("format_version"), content.pop("checksum", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise EngineError(
                f"{path} has format {version}, from a newer redraft; this one reads up to "
                f"{FORMAT_VERSION}. Upgrade redraft, or else: {_remedy(content, folder)}"
            )
        if checksum != _checksum(content):
            raise EngineError(f"{path} is damaged or was edited. {_remedy(content, folder)}")
        upgrade(content)
        known = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        try:
            return TypeAdapter(cls).validate_python(known, extra="forbid")
        except ValidationError as cause:
            place = ".".join(map(str, cause.errors()[0]["loc"]))
            raise EngineError(
                f"{path} is not as this redraft writes it, at {place}. "
                f"Upgrade redraft, or else: {_remedy(content, folder)}"
            ) from cause

    def check_files(self, folder: Path) -> None:
        """Require every file that running needs, as it was written."""
        unused = (GRAPH, GRAPH_DATA, KERNELS) if self.prefix + PLAN in self.files else ()
        for name in (name for name in self.files if Path(name).name not in unused):
            try:
                found = FileRecord.of(folder / name)
            except OSError as cause:
                raise self.refusal(
                    folder, f"Cannot read {folder / name}: {cause.strerror}."
                ) from cause
            if found.size != (size := self.files[name].size):
                problem = f"{folder / name} is damaged: it has {found.size:,} bytes, not {size:,}."
                raise self.refusal(folder, problem)
            if found != self.files[name]:
                raise self.refusal(folder, f"{folder / name} is damaged: its checksum has changed.")

    def refusal(self, folder: Path, problem: str) -> EngineError:
        return EngineError(f"{problem} {_rebuild(self.recipe, folder)}")


_BUILD_ANEW = "Remove the folder, and make it again with `redraft build MODEL --out DIR`."


def _rebuild(recipe: Recipe, folder: Path) -> str:
    return f"Rebuild the engine with:\n{recipe.command(folder)}"


def _remedy(content: dict[str, Any], folder: Path) -> str:
    """The command that rebuilds the engine, as far as a doubtful manifest tells it."""
    try:
        return _rebuild(TypeAdapter(Recipe).validate_python(content.get("recipe")), folder)
    except ValidationError:
        return _BUILD_ANEW


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
