"""The cache of traces cannot serve the graph of another model."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from unittest import mock

import torch

from redraft.builder.onnx import export, trace_cache, tracing
from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.format.tensors import TensorSpec
from redraft.models.spec import from_json
from redraft.step.signature import declare
from tests.support import engines


def variations(value, path=""):
    """Copies of a spec, each with one number or flag changed, and the path to that."""
    if isinstance(value, bool | int | float):
        yield path, (not value) if isinstance(value, bool) else 2 * value or 4
    elif isinstance(value, tuple) and value:
        yield from ((at, (new, *value[1:])) for at, new in variations(value[0], path))
    elif is_dataclass(value):
        for name in (field.name for field in fields(value)):
            for at, new in variations(getattr(value, name), f"{path}.{name}"):
                yield at, replace(value, **{name: new})


def test_every_setting_that_shapes_a_graph_changes_its_key(checkpoint, drafter, tmp_path):
    folder = engines.build(checkpoint, tmp_path / "e", "torch", drafter, quantize="int4")

    def keys(config):
        signature = declare(config, engines.BATCH, 128, config.draft_len)
        with mock.patch.object(tracing, "trace", trace_cache.path_of):
            layer = tracing._trace_layer(config, config.decoder.layers[0], skippable=())
            return layer, *(
                f(config, signature) for f in (tracing._trace_frame, tracing._trace_decoder)
            )

    # A quantized head is a copy whether or not it is tied, so the plain step is varied too.
    quantized, changed = from_json(Manifest.read(folder).step), defaultdict(bool)
    for config in (quantized, replace(quantized, quantize=None)):
        before = keys(config)
        for path, other in variations(config):
            with suppress(OptionError):  # a split that cuts int4's blocks; the plain step has none
                changed[path] |= keys(other) != before
    del changed[".snapshots"]  # which only the runtime reads
    # These two round the weights, and a trace holds none.
    del changed[".narrow_scales"], changed[".signed_scales"]
    assert len(changed) > 25 and [path for path in changed if not changed[path]] == []


def test_a_trace_is_made_again_only_if_it_is_damaged_or_the_code_is_new(tmp_path, monkeypatch):
    specs = [TensorSpec("x", "float32", ("batch", "nodes", 4), "result")]
    given = (torch.nn.Linear(4, 4, bias=False), lambda linear, t: [linear(t["x"])], specs, ["y"])
    monkeypatch.setattr(trace_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(export, "trace", traced := mock.Mock(wraps=export.trace))
    first, second = (str(trace_cache.trace(*given)) for _ in range(2))
    assert first == second and traced.call_count == 1
    (path := trace_cache.path_of(*given)).write_bytes(path.read_bytes()[:-9])
    assert str(trace_cache.trace(*given)) == first and traced.call_count == 2
    monkeypatch.setattr(trace_cache, "_code_digest", lambda: "another version")
    monkeypatch.setattr(trace_cache, "cache_folder", lambda: path)  # which cannot be written in
    assert str(trace_cache.trace(*given)) == first and traced.call_count == 3
