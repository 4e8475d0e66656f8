"""What `redraft train` records in a drafter's config.json, beside the keys of its format."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from redraft.errors import CheckpointError

FORMAT_VERSION = 1
OWN_FIELDS = "redraft"  # the key of config.json under which they are stored


@dataclass(frozen=True)
class Provenance:
    base_model: str | None = None
    base_fingerprint: str | None = None
    trained_depth: int | None = None
    command: str | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any], origin: object) -> "Provenance":
        """Read it from a config.json, which messages call `origin`. Any key may be absent."""
        section = config.get(OWN_FIELDS, {})
        version = section.get("format_version", 1) if isinstance(section, dict) else None
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{origin} needs format_version as an integer of at least 1.")
        if version > FORMAT_VERSION:
            raise CheckpointError(f"{origin} comes from a newer redraft. Upgrade redraft.")
        return cls(**{field.name: section.get(field.name) for field in fields(cls)})

    def stored(self) -> dict[str, Any]:
        """Return the object to store under OWN_FIELDS."""
        return {"format_version": FORMAT_VERSION, **vars(self)}
