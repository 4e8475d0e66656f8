"""Reading an earlier format's manifest as today's."""

from typing import Any

Json = dict[str, Any]

_HEADS = ("heads", "kv_heads", "head_size", "qkv_bias", "output_bias")
_SHARED = ("vocab_size", "hidden_size", "rotary_size", "tied_head", "skippable")


def upgrade(content: Json) -> None:
    for graph in filter(None, (content, content["draft_graph"])):
        if "kind" not in graph["step"]:
            graph["step"] = _step_of_format_1(graph["step"])


def _step_of_format_1(step: Json) -> Json:
    """It knew one kind of layer and one of drafter, and had blocks of 16 tokens."""
    flat = step["decoder"]
    norm = {"kind": "rms_norm", "eps": flat["norm_eps"]}
    attention = {"kind": "attention", "norm": norm, "head_norm": norm if flat["qk_norm"] else None}
    attention |= {key: flat[key] for key in _HEADS}
    mlp = {"kind": "gated_mlp", "norm": norm, "size": flat["mlp_size"], "bias": flat["mlp_bias"]}
    layers = [
        {"kind": "layer", "attention": attention | {"window": window}, "mlp": mlp}
        for window in flat["windows"]
    ]
    decoder = {"kind": "decoder", "layers": layers, "norm": norm} | {k: flat[k] for k in _SHARED}
    drafter = step["drafter"] and {"kind": "redrafter", **step["drafter"]}
    return step | {"kind": "step", "decoder": decoder, "drafter": drafter, "block_size": 16}
