"""The step run eagerly by torch: the reference, and the way on a GPU without TensorRT."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from redraft import backends
from redraft.manifest import WEIGHT_SHARDS, Manifest
from redraft.models.checkpoint import fill
from redraft.models.step import Step, StepConfig, run_flat
from redraft.runtime.device import Cpu, Gpu


class TorchExecutor:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self.device = Gpu() if backends.gpu_capability() else Cpu()
        self._signature = manifest.signature
        shards = [folder / name for name in manifest.files if Path(name).match(WEIGHT_SHARDS)]
        with self.device.scope():
            where = str(self.device.torch_device)
            weights = (item for shard in shards for item in load_file(shard, where).items())
            self.step = fill(Step(StepConfig.from_json(manifest.step)), weights)

    def launch(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        results = run_flat(self.step, tensors)
        for spec, result in zip(self._signature.outputs, results, strict=True):
            if spec.role != "cache":  # which was updated in place
                tensors[spec.name].copy_(result)
