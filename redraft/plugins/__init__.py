"""The few ops that each back end runs in its own way.

Called eagerly, an op runs its PyTorch reference, or on a GPU its Triton kernel. Under
`torch.export` it leaves one node in the "redraft" domain. The builder then lowers that node: it
replaces it with the ONNX nodes that suit the back end.
"""

import torch

KERNEL_DOMAIN = "redraft.cpu"  # the ONNX domain of the ops that have C kernels in cpu/


def exporting() -> bool:
    """Whether the caller is being traced to ONNX."""
    # Some versions of torch.compile claim to be exporting too.
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
