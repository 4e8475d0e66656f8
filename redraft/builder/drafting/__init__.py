"""Choosing an engine's drafter, and loading or calibrating it."""
