"""What `redraft train` records in a drafter's config.json, beside the keys of its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from redraft.errors import CheckpointError

FORMAT_VERSION = 1
OWN_FIELDS = "redraft"


@dataclass(frozen=True)
class Provenance:
    base_model: str | None = None
    base_fingerprint: str | None = None
    trained_depth: int | None = None
    command: str | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any], origin: object) -> "Provenance":
        own = config.get(OWN_FIELDS, {})
        version = own.get("format_version", 1) if isinstance(own, dict) else None
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{origin} needs format_version as an integer of at least 1.")
        if version > FORMAT_VERSION:
            raise CheckpointError(f"{origin} comes from a newer redraft. Upgrade redraft.")
        return cls(**{name: own.get(name) for name in cls.__dataclass_fields__})

    def stored(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}
