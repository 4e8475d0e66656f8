"""Tracing takes many seconds and reads no weight, so tests whose graphs are equal share a trace."""

import hashlib
from dataclasses import replace

import onnx_ir as ir
from filelock import FileLock

from redraft.builder.tracing import trace_frame, trace_layer
from redraft.models.step import Step

# These reach the frame only as the sizes of its weights and of the tensors that it passes on.
LAYER_FIELDS = (
    *("qkv_bias", "output_bias", "mlp_bias", "qk_norm", "mlp_size"),
    *("heads", "kv_heads", "head_size", "rotary_size"),
)


class SharedTraces:
    """Kept in a folder, since the test processes share them too."""

    def __init__(self, folder):
        self._folder = folder

    def frame(self, config, signature):
        decoder = replace(config.decoder, **dict.fromkeys(LAYER_FIELDS))
        inputs = [spec for spec in signature.inputs if spec.role != "cache"]
        key = (
            replace(config, decoder=decoder, quantize=bool(config.quantize), capacity=None),
            inputs,
        )
        model = self._traced(key, lambda: trace_frame(config, signature))
        for name, weight in Step(config).state_dict().items():
            if name in model.graph.initializers:
                model.graph.initializers[name].shape = ir.Shape(weight.shape)
        return model

    def layer(self, config):
        decoder = replace(config.decoder, windows=(), tied_head=None, vocab_size=None)
        return self._traced((decoder, config.dtype, config.quantize), lambda: trace_layer(config))

    def _traced(self, key, trace):
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.onnx"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                model = trace()
                for weight in model.graph.initializers.values():
                    if weight.const_value is None:  # which a saved graph cannot express
                        weight.const_value = ir.ExternalTensor(
                            "none", 0, 0, weight.dtype, shape=weight.shape, name=weight.name
                        )
                path.write_bytes(ir.to_proto(model).SerializeToString())
        model = ir.load(path)
        for weight in model.graph.initializers.values():
            if isinstance(weight.const_value, ir.ExternalTensor):
                weight.const_value = None
        return model
