"""The child process of plan.py: reads a job on standard input, writes a plan and a report."""

import json
import sys
from pathlib import Path
from typing import Any

from polygraphy import config as settings
from polygraphy.backend import trt as backend
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER


def compile_job(job: dict[str, Any], *, decompose: bool) -> dict[str, Any]:
    builder, network, parser = backend.network_from_onnx_path(job["graph"], strongly_typed=True)
    if decompose:
        backend.set_decomposable_attentions((builder, network, parser))
    tensors = [network.get_input(i) for i in range(network.num_inputs)]
    tensors += [network.get_output(i) for i in range(network.num_outputs)]
    found = {tensor.name: (tensor.dtype.name, list(tensor.shape)) for tensor in tensors}

    profiles = [backend.Profile() for _ in job["profiles"]]
    for profile, shapes in zip(profiles, job["profiles"], strict=True):
        for name, bounds in shapes.items():
            profile.add(name, *map(tuple, bounds))
    if settings.USE_TENSORRT_RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(profiles=profiles)
    else:
        config = backend.CreateConfig(profiles=profiles)
    with backend.engine_bytes_from_network((builder, network, parser), config) as plan:
        Path(job["plan"]).write_bytes(plan)
    return {
        "tensors": found,
        "fusion_failed": decompose,
        "version": sys.modules[_library()].__version__,
    }


def _library() -> str:
    return "tensorrt_rtx" if settings.USE_TENSORRT_RTX else "tensorrt"


def main() -> None:
    job = json.load(sys.stdin)
    errors: list[str] = []
    G_LOGGER.error = lambda message, *args, **kwargs: errors.append(str(message))
    try:
        try:
            report = compile_job(job, decompose=False)
        except PolygraphyException:
            # Which attention kernels exist varies with the library and the GPU.
            if not any("attention" in error.lower() for error in errors):
                raise
            errors.clear()
            report = compile_job(job, decompose=True)
    except PolygraphyException as failure:
        # The first error is the cause. Without a GPU, a line about the driver often follows it.
        report = {"error": " ".join([*errors, str(failure)][0].split())}
    except OSError as failure:
        if failure.errno is None:
            raise
        report = {"errno": failure.errno}
    Path(job["report"]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
