"""Converting the manifest of an earlier release to today's form.

A key that an earlier release did not write needs nothing here if its dataclass field has a default.
"""

from typing import Any

Json = dict[str, Any]

# Format 1 kept all sizes in one flat object. These keys now belong to each layer's attention,
_ATTENTION_KEYS = ("heads", "kv_heads", "head_size", "qkv_bias", "output_bias")
# and these still belong to the decoder.
_DECODER_KEYS = ("vocab_size", "hidden_size", "rotary_size", "tied_head", "skippable")
_FORMAT_1_BLOCK_SIZE = 16


def upgrade(manifest: Json) -> None:
    """Convert, in place, the JSON of the model's graph and of any draft model's."""
    graphs = [manifest]
    if manifest["draft_graph"]:
        graphs.append(manifest["draft_graph"])
    for graph in graphs:
        if "kind" not in graph["step"]:
            graph["step"] = _upgrade_format_1_step(graph["step"])
        # Before models could be split, the number of ranks was not stored.
        graph["step"]["decoder"].setdefault("ranks", 1)


def _upgrade_format_1_step(step: Json) -> Json:
    """Format 1 named no kinds, because its only drafter in the graph was the ReDrafter."""
    drafter = None
    if step["drafter"]:
        drafter = {"kind": "redrafter", **step["drafter"]}
    return {
        **step,
        "kind": "step",
        "decoder": _upgrade_format_1_decoder(step["decoder"]),
        "drafter": drafter,
        "block_size": _FORMAT_1_BLOCK_SIZE,
    }


def _upgrade_format_1_decoder(flat: Json) -> Json:
    """Every layer had attention, a gated MLP and RMS norms, and only their windows differed."""
    norm = {"kind": "rms_norm", "eps": flat["norm_eps"]}
    attention = {
        "kind": "attention",
        "norm": norm,
        "head_norm": norm if flat["qk_norm"] else None,
        **{key: flat[key] for key in _ATTENTION_KEYS},
    }
    mlp = {"kind": "gated_mlp", "norm": norm, "size": flat["mlp_size"], "bias": flat["mlp_bias"]}
    layers = [
        {"kind": "layer", "attention": {**attention, "window": window}, "mlp": mlp}
        for window in flat["windows"]
    ]
    return {
        "kind": "decoder",
        "layers": layers,
        "norm": norm,
        **{key: flat[key] for key in _DECODER_KEYS},
    }
