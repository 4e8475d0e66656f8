"""A plan's GPU targets, and standard TensorRT's timing cache, which only a GPU can really fill."""

import pytest

from redraft import RedraftError, backends
from redraft.builder.tensorrt import plan
from redraft.builder.tensorrt.targets import choose_targets
from redraft.format.paths import cache_folder
from redraft.format.recipe import Recipe

plan_compiler = pytest.importorskip("redraft.builder.tensorrt.plan_compiler")


@pytest.mark.parametrize(
    ("library", "gpu", "wanted", "chosen"),
    [
        ("tensorrt_rtx", None, None, ["sm_89", "sm_120", "sm_121"]),
        ("tensorrt_rtx", (8, 6), None, ["sm_86"]),
        ("tensorrt_rtx", (9, 0), None, ["sm_89", "sm_120", "sm_121"]),
        ("tensorrt_rtx", None, "sm_89, sm_120,sm_89", ["sm_89", "sm_120"]),
        ("tensorrt_rtx", (9, 0), "current", ["sm_90"]),
        ("tensorrt", (9, 0), None, ["sm_90"]),
        ("tensorrt", (9, 0), "sm_90", ["sm_90"]),
        ("tensorrt", (9, 0), "sm_80", "builds for the GPU that it runs on"),
        ("tensorrt_rtx", None, "current", "needs a GPU"),
        ("tensorrt_rtx", None, "sm_90", "does not build for"),
        ("tensorrt_rtx", None, "sm_75", "--dtype fp16"),
    ],
)
def test_targets(monkeypatch, library, gpu, wanted, chosen):
    monkeypatch.setattr(backends, "gpu_capability", lambda: gpu)
    arguments = (
        Recipe("model", gpu_targets=wanted),
        backends.BackendChoice("tensorrt", True, library, ""),
    )
    if isinstance(chosen, str):
        with pytest.raises(RedraftError, match=chosen):
            choose_targets(*arguments)
    else:
        assert choose_targets(*arguments) == chosen


@pytest.mark.parametrize(
    ("library", "gpu", "options", "chosen"),
    [
        ("tensorrt", (9, 0), {}, ["sm_90"]),
        ("tensorrt_rtx", None, {}, ["sm_89", "sm_120", "sm_121"]),
        ("tensorrt_rtx", (8, 6), {"gpu_targets": "sm_120"}, ["sm_120"]),
        ("tensorrt", (8, 0), {}, "no fp8 kernels for sm_80"),
        ("tensorrt_rtx", (8, 6), {}, "no fp8 kernels for sm_86"),
        ("tensorrt_rtx", None, {"gpu_targets": "sm_89,sm_80"}, "sm_80.*only later GPUs"),
        ("tensorrt", (8, 0), {"quantize": None, "draft_quantize": "fp8"}, "--draft-quantize fp8"),
    ],
)
def test_fp8_is_for_the_gpus_that_have_it(monkeypatch, library, gpu, options, chosen):
    monkeypatch.setattr(backends, "gpu_capability", lambda: gpu)
    recipe = Recipe("model", **{"quantize": "fp8"} | options)
    choice = backends.BackendChoice("tensorrt", True, library, "")
    if isinstance(chosen, str):
        with pytest.raises(RedraftError, match=chosen):
            choose_targets(recipe, choice)
    else:
        assert choose_targets(recipe, choice) == chosen


@pytest.mark.parametrize(
    ("gpu", "name"),
    [((9, 0), "timing-sm_90.cache"), ((12, 1), "timing-sm_121.cache"), (None, "timing-sm_.cache")],
)
def test_each_kind_of_gpu_has_a_timing_cache_of_its_own(monkeypatch, gpu, name):
    monkeypatch.setattr(backends, "gpu_capability", lambda: gpu)
    assert plan.timing_cache_path() == cache_folder() / name


class BuilderConfig:
    """Its timing cache is the bytes themselves, which must begin with this GPU's name."""

    def create_timing_cache(self, blob):
        return None if blob == b"damaged" else blob

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return ignore_mismatch or cache[:4] in (b"", b"ours")

    def get_timing_cache(self):
        return self

    def serialize(self):
        return (self.timings or b"ours") + b"+"


@pytest.mark.parametrize("stale", [None, b"damaged", b"theirs++"])
def test_timings_are_kept_and_stale_ones_are_replaced(tmp_path, stale):
    path = tmp_path / "timings"
    if stale:
        path.write_bytes(stale)
    for expected in (b"ours+", b"ours++"):
        plan_compiler.load_timings(config := BuilderConfig(), path)
        plan_compiler.save_timings(config, path)
        assert path.read_bytes() == expected
