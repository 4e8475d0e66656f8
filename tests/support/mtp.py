"""Tiny Qwen3.5 checkpoints with an MTP head, and what transformers' own head makes of them."""

import json
from functools import lru_cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import families, tiny

_FULL_LAYER = "layers.1."
KEYS = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}


def random_model(family, **changes):
    """It ends in full attention, as the published models do and as transformers' head requires."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return families.random_model(family, **layers | changes)


def random_head(model):
    """Its state is mostly the token's embedding, so it is right often but not always.

    The names are the published ones, with the experts stacked.
    """
    width = model.config.hidden_size
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    head = {
        "mtp.fc.weight": torch.eye(width, 2 * width) + 0.2 * noise(width, 2 * width) / width**0.5,
        "mtp.pre_fc_norm_embedding.weight": 0.1 * noise(width),
        "mtp.pre_fc_norm_hidden.weight": 0.3 * noise(width),
        "mtp.norm.weight": model.model.norm.weight.detach() + 0.03 * noise(width),
    }
    for name, weight in model.model.state_dict().items():
        if name.startswith(_FULL_LAYER):
            blurred = weight + 0.5 * weight.std() * noise(*weight.shape)
            head[name.replace(_FULL_LAYER, "mtp.layers.0.")] = blurred
    return head


def add_head(folder, head, **config_keys):
    path = folder / "model.safetensors"
    save_file(load_file(path) | head, path, {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | KEYS | config_keys))
    return folder


def save(model, folder, head=None, **config_keys):
    head = random_head(model) if head is None else head
    return add_head(tiny.save(model, folder), head, **config_keys)


class Reference:
    """transformers' model and MTP head, which it reads from the checkpoint itself."""

    def __init__(self, folder):
        pytest.importorskip("transformers", minversion="5.27")
        from transformers.modeling_layers import MtpModel

        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        self.model.config.num_mtp_layers = 1
        self.model.config.mtp_layer_types = ["full_attention"]
        self._head = MtpModel.from_pretrained(self.model).eval()
        self._states = lru_cache(maxsize=None)(self._states_uncached)

    def path_score(self, text, path):
        """The head's log-probability of the drafted `path` after `text`, which ends in the root."""
        score = 0.0
        for depth, token in enumerate(path):
            score += float(self.logprobs(text, path[:depth])[token])
        return score

    @torch.no_grad()
    def logprobs(self, text, path):
        states = self._states(tuple(text), (None, *path))
        return self.model.lm_head(states[0, -1]).log_softmax(-1)

    @torch.no_grad()
    def _states_uncached(self, text, path):
        """The model's state at each token before the root, and then the head's along `path`.

        The root stands in `path` as None.
        """
        if not path:
            return self.model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        states = self._states(text, path[:-1])
        following = torch.tensor([[*text[1:], *path[1:]]])
        positions = torch.arange(1, following.shape[1] + 1)[None]
        outputs = self._head.forward_layer(0, states, positions, None, input_ids=following)
        return torch.cat([states, outputs[:, -1:]], dim=1)
