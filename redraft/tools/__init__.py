"""Measuring and checking an engine: bench, verify and inspect."""
