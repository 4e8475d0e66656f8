"""Ahead-of-time TensorRT engines for LLMs, with speculative decoding inside."""

__version__ = "0.1.0"
