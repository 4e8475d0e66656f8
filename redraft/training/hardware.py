"""Where training runs, and in what precision."""

import torch

from redraft import backends


def training_device() -> torch.device:
    return torch.device("cuda" if backends.gpu_capability() else "cpu")


def has_fast_bf16() -> bool:
    if training_device().type == "cuda":
        return not backends.gpu_lacks_bf16()
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def model_dtype() -> torch.dtype:
    """The dtype in which the model generates its training data."""
    return torch.bfloat16 if has_fast_bf16() else torch.float32
