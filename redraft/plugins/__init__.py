"""The few ops that each back end lowers its own way.

Called eagerly, an op runs its PyTorch reference. Under `torch.export` it leaves one node in the
`redraft` domain, which the builder replaces with the back end's lowering.
"""
