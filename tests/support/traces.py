"""Tracing takes many seconds, so the processes of a run of the tests never make one trace twice."""

from functools import cache

from filelock import FileLock
from torch.onnx._internal.exporter import _registration

from redraft.builder.onnx import trace_cache, tracing

_torchlib_ops = cache(_registration.onnxscript_apis.get_torchlib_ops)


class SharedTraces:
    """Kept in a new folder for each run, since the tests define modules of their own."""

    def __init__(self, folder):
        self._folder = folder

    def install(self, set_attribute=setattr):
        set_attribute(trace_cache, "cache_folder", lambda: self._folder)
        set_attribute(tracing, "trace", _trace_in_turn)
        # The exporter would otherwise parse all its translations again for each trace.
        set_attribute(_registration.onnxscript_apis, "get_torchlib_ops", _torchlib_ops)


def _trace_in_turn(*given):
    with FileLock(trace_cache.path_of(*given).with_suffix(".lock")):
        return trace_cache.trace(*given)
