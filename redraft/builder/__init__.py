"""From a checkpoint to an engine folder: step -> ONNX -> plan."""
