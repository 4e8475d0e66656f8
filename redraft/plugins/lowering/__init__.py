"""The plugin ops as each back end's own ONNX nodes."""
