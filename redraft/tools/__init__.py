"""Measuring and checking an engine: bench, profile and verify."""
