"""The step and its parts as torch modules and pure functions, and reading checkpoints."""
