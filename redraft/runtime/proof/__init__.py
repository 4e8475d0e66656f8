"""Proving a new plan on the GPU at hand, by comparing it with the torch step."""

from redraft.runtime.proof.compare import prove

__all__ = ["prove"]
