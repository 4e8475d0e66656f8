"""Compiling real plans.

Without a GPU the compiler is TensorRT-RTX, and nothing loads the plans. Each takes half a minute or
more, so a test compiles several features together wherever it can.
"""

from unittest import mock

import pytest
import torch

from redraft import backends
from redraft.builder.tensorrt import plan
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from tests.support import engines

needs_a_compiler = pytest.mark.skipif(
    not (
        backends.installed(backends.RTX)
        or (torch.cuda.is_available() and backends.installed(backends.STANDARD))
    ),
    reason="needs TensorRT-RTX, or TensorRT and a GPU",
)
needs_rtx_and_no_gpu = pytest.mark.skipif(
    not backends.installed(backends.RTX) or torch.cuda.is_available(),
    reason="needs TensorRT-RTX, on a machine with no GPU",
)


def compile_checkpoint(checkpoint, out, drafter="none", build=None, **options):
    """Build a plan. Return its manifest, and whether its attention was decomposed.

    The limits are the tiny ones of `engines.build`, unless another `build` is given.
    """
    build = build or engines.build
    with (
        mock.patch.object(plan, "check_network", wraps=plan.check_network) as check,
        mock.patch.object(Reporter, "say") as say,
    ):
        build(checkpoint, out, backend="tensorrt", drafter=drafter, keep_onnx=True, **options)
    manifest = Manifest.read(out)
    network, _ = check.call_args_list[0].args
    assert network.keys() == manifest.signature.tensors.keys()
    prefix = manifest.of_rank(0).prefix
    weight_bytes = manifest.files[f"{prefix}model.onnx.data"].size
    assert manifest.files[f"{prefix}model.plan"].size > 0.9 * weight_bytes
    assert manifest.gpu_targets and ("plain" in manifest.signature.profiles) == (drafter != "none")
    return manifest, "attention is decomposed" in str(say.call_args_list)
