"""From a step to an ONNX graph and its weights."""
