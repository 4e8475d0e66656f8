"""Distilling a drafter from a checkpoint."""
