"""The lowerings: each plugin op, written in the ONNX nodes that suit a back end."""
