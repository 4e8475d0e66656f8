"""The stages of a step, which name the graph's nodes and the ranges of a profile."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, get_args

import torch
import torch.fx.traceback

Stage = Literal["attention", "mlp", "head", "sampling", "verification", "drafting", "tree"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def stage(name: Stage) -> AbstractContextManager[object]:
    """Label the ops of a `with` block, for the exported graph or for torch's profiler."""
    if torch.compiler.is_dynamo_compiling():
        return nullcontext()
    if torch.compiler.is_exporting():
        return torch.fx.traceback.annotate({"stage": name})
    return torch.profiler.record_function(name)
