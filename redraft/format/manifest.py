"""manifest.json: all that the runtime knows about an engine."""

import json
import zlib
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from redraft.backends import TRAITS, BackendTraits
from redraft.errors import EngineError
from redraft.format.checksums import size_and_crc32
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature, lookahead
from redraft.format.upgrades import upgrade
from redraft.jsonfile import read_object

FORMAT_VERSION = 3

# The files of an engine's folder.
MANIFEST = "manifest.json"
GRAPH = "model.onnx"
GRAPH_DATA = "model.onnx.data"
PLAN = "model.plan"
KERNELS = "model.kernels.json"
WEIGHT_SHARDS = "weights-*.safetensors"
DRAFT_FOLDER = "draft/"
TOKENIZER = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
_RANK_FOLDER = "rank-"
# These two are written at run time, and so are not in the manifest.
RUNTIME_CACHE = "model.runtime-cache"
SELF_CHECK = "model.self-check.json"

_BUILD_ANEW = "Remove the folder, and make it again with `redraft build MODEL --out DIR`."


def rank_prefix(rank: int, ranks: int) -> str:
    """Return the subfolder of one rank's files, or "" for a model that is not split."""
    return f"{_RANK_FOLDER}{rank}/" if ranks > 1 else ""


class FileRecord(NamedTuple):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        return cls(*size_and_crc32(path))


@dataclass(frozen=True)
class GraphRecord:
    """The fields of a manifest in which a draft model differs from the model."""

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
    weight_bytes: int  # like `signature`, this describes one rank
    drafter_kind: str
    draft_graph: GraphRecord | None  # a draft model's
    libraries: dict[str, str]  # the versions that built it, redraft's own among them
    gpu_targets: list[str]
    files: dict[str, FileRecord]
    # The checkpoint's sampling keys. None if the engine was built before they were stored.
    generation_config: dict[str, Any] | None = None
    narrowed_bytes: int = 0  # how much less a token reads because matrices are packed
    proved_on: str | None = None  # the GPU on which a plan gave the torch step's results
    prefix: str = ""  # the subfolder that holds the graph's files, such as "draft/"
    format_version: int = FORMAT_VERSION

    @property
    def draft_model(self) -> "Manifest | None":
        """This manifest, with the draft model's graph in the place of the model's."""
        if self.draft_graph is None:
            return None
        return replace(self, **vars(self.draft_graph), draft_graph=None, prefix=DRAFT_FOLDER)

    @property
    def ranks(self) -> int:
        return self.step["decoder"]["ranks"]

    def of_rank(self, rank: int) -> "Manifest":
        """Return a manifest of only the files that `rank` reads. A draft model is rank 0's."""
        prefix = rank_prefix(rank, self.ranks)
        if rank == 0:
            draft_graph = self.draft_graph
            private_folders = [_RANK_FOLDER]
        else:
            draft_graph = None
            private_folders = [_RANK_FOLDER, DRAFT_FOLDER]
        files = {
            name: record
            for name, record in self.files.items()
            if name.startswith(prefix) or not name.startswith(tuple(private_folders))
        }
        return replace(self, prefix=prefix, files=files, draft_graph=draft_graph)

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
    def is_packed(self) -> bool:
        """Whether a call is one list of tokens. Before format 3 it was a row for each request."""
        return "tokens" in self.signature.profiles["prompt"]

    @property
    def snapshots(self) -> int:
        """How many copies of one request's recurrent states are kept, to reuse prefixes."""
        return self.step.get("snapshots", 0)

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
    def likely_tokens(self) -> int:
        """How many of the likeliest tokens after each node are reported, for token recycling."""
        return self.step.get("likely_tokens", 0)

    @property
    def reads_next_token(self) -> bool:
        """Whether the drafter's cache, at each token, depends on the token after it too."""
        return any(spec.name == "next_tokens" for spec in self.signature.inputs)

    @property
    def backend(self) -> BackendTraits:
        return TRAITS[self.recipe.backend]

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers have a state, which holds only the end of a text."""
        return any(spec.role == "state" for spec in self.signature.inputs)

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
        checksum = content.pop("checksum", None)
        version = content.get("format_version")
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
        has_plan = self.prefix + PLAN in self.files
        for name, expected in self.files.items():
            path = folder / name
            if has_plan and path.name in (GRAPH, GRAPH_DATA, KERNELS):
                continue  # a plan runs without them
            try:
                actual = FileRecord.of(path)
            except OSError as cause:
                raise self.refusal(folder, f"Cannot read {path}: {cause.strerror}.") from cause
            if actual.size != expected.size:
                problem = f"{path} is damaged: it has {actual.size:,} bytes, not {expected.size:,}."
                raise self.refusal(folder, problem)
            if actual.crc32 != expected.crc32:
                raise self.refusal(folder, f"{path} is damaged: its checksum has changed.")

    def refusal(self, folder: Path, problem: str) -> EngineError:
        """Return an error that states `problem`, and then the command that rebuilds the engine."""
        return EngineError(f"{problem} {_rebuild_advice(self.recipe, folder)}")


def _rebuild_advice(recipe: Recipe, folder: Path) -> str:
    return f"Rebuild the engine with:\n{recipe.command(folder)}"


def _remedy(content: dict[str, Any], folder: Path) -> str:
    """Say how to rebuild the engine: by its own recipe, if that part of `content` is valid."""
    try:
        return _rebuild_advice(TypeAdapter(Recipe).validate_python(content.get("recipe")), folder)
    except ValidationError:
        return _BUILD_ANEW


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
