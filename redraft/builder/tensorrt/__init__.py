"""From an ONNX graph to a plan: its GPUs, its limits, and its compilation."""
