"""Random heads in each published layout, and their maths written out plainly."""

import json
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import redraft
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.ngrams import NgramDrafter
from tests.support import engines
from tests.support.tiny import HIDDEN, TURN, VOCAB_SIZE, random_prompts

LAYERS, HEADS, KV_HEADS, HEAD_SIZE, INNER, KEPT, BLOCK, MASK = 8, 4, 2, 8, 48, 100, 5, 270


@dataclass
class Head:
    """What a head computes, stated apart from the config that should make the engine do so."""

    kind: str = "eagle3"
    taps: tuple = (2, 4, 5)
    layers: int = 1
    width: int = HIDDEN
    theta: float = 1e4
    traits: set = field(default_factory=set)  # flags, "qwen3" and "bias"
    tensors: tuple = ("lm_head", "d2t")  # of the optional ones
    prefix: str = "layers.0"
    file: str = "model.safetensors"
    windows: tuple = (None, None)
    causal: tuple = (False, False)

    def __post_init__(self):
        size, wide, eagle = self.width, len(self.taps) * HIDDEN, self.kind == "eagle3"
        shapes = {"fc": (size, wide), "norm": (size,), "layers.0." * eagle + "hidden_norm": (size,)}
        for i in range(self.layers):
            read = 2 * size if eagle and not i else size
            own = {f"self_attn.{n}_proj": (KV_HEADS * HEAD_SIZE, read) for n in "kv"}
            own |= {"self_attn.q_proj": (HEADS * HEAD_SIZE, read), "mlp.down_proj": (size, INNER)}
            own |= {"self_attn.o_proj": (size, HEADS * HEAD_SIZE)}
            own |= {f"mlp.{n}_proj": (INNER, size) for n in ("gate", "up")}
            own |= {f"{n}_layernorm": (size,) for n in ("input", "post_attention")}
            if "qwen3" in self.traits or not eagle:
                own |= {f"self_attn.{n}_norm": (HEAD_SIZE,) for n in "qk"}
            shapes |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
        rows = KEPT if "d2t" in self.tensors else VOCAB_SIZE
        optional = {"embed_tokens": (VOCAB_SIZE, size), "lm_head": (rows, size)}
        shapes |= {name: optional[name] for name in optional if name in self.tensors}
        shapes |= {"input_norm": (wide,)} if "norm_before_fc" in self.traits else {}
        shapes |= {f"fc_norm.{i}": (HIDDEN,) for i in range(3) if "fc_norm" in self.traits}
        rng, self.w = torch.Generator().manual_seed(0), {}
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=rng)
            self.w[f"{name}.weight"] = 1.5 * noise / shape[1] ** 0.5 if shape[1:] else 1 + noise / 3
            if "bias" in self.traits and "self_attn" in name:
                self.w[f"{name}.bias"] = torch.randn(shape[0], generator=rng) / 3
        self.tokens = torch.randperm(VOCAB_SIZE, generator=rng)[:rows].sort().values
        if "d2t" in self.tensors:
            self.w["d2t"] = self.tokens - torch.arange(rows)
        if "t2d" in self.tensors:
            self.w["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.tokens)

    def save(self, folder, config):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        named = {name.replace("layers.0", self.prefix): w for name, w in self.w.items()}
        (torch.save if self.file.endswith(".bin") else save_file)(named, folder / self.file)
        return folder

    @torch.no_grad()
    def draft(self, model, text, depth):
        """The greedy chain after `text`, which ends in the root, and its log-probabilities."""
        last = []
        with model.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
            states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        taps = [[*states[:-1], *last][tap][0] for tap in self.taps]
        if "fc_norm" in self.traits:
            taps = [self.norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps)]
        f = torch.cat(taps, dim=1)
        g = self.linear("fc", self.norm("input_norm", f) if "norm_before_fc" in self.traits else f)
        embedding = self.w.get("embed_tokens.weight", model.model.embed_tokens.weight)
        head = self.w.get("lm_head.weight", model.lm_head.weight[self.tokens])
        run = self.eagle3 if self.kind == "eagle3" else self.dflash
        best = (run(g, text, embedding, head, depth) @ head.T).log_softmax(-1).max(-1)
        return self.tokens[best.indices].tolist(), best.values.tolist()

    def eagle3(self, g, text, embedding, head, depth):
        following, found = text[1:], []
        for _ in range(depth):
            seen = torch.ones(len(g), len(g)).tril().bool()
            normed = self.norm("layers.0.hidden_norm", g)
            u = torch.cat([self.norm("layers.0.input_layernorm", embedding[following]), normed], 1)
            x = self.layer(0, normed if "norm_before_residual" in self.traits else g, u, seen)
            for i in range(1, self.layers):
                x = self.layer(i, x, self.norm(f"layers.{i}.input_layernorm", x), seen)
            found.append(self.norm("norm", x[-1]))
            g = torch.cat([g, (found[-1] if "norm_output" in self.traits else x[-1])[None]])
            following = [*following, int(self.tokens[(head @ found[-1]).argmax()])]
        return torch.stack(found)

    def dflash(self, g, text, embedding, head, depth):
        context, z = self.norm("hidden_norm", g), embedding[[text[-1]] + [MASK] * (BLOCK - 1)]
        behind = torch.arange(len(g), len(g) + BLOCK)[:, None] - torch.arange(len(g) + BLOCK)
        for i in range(self.layers):
            seen = (behind < (self.windows[i] or 999)) & (behind >= (0 if self.causal[i] else -999))
            u = torch.cat([context, self.norm(f"layers.{i}.input_layernorm", z)])
            z = self.layer(i, z, u, seen)
        return self.norm("norm", z)["sample_from_anchor" not in self.traits :][:depth]

    def layer(self, i, residual, u, seen):
        """Attention over all of `u`, by its last rows, and then the MLP."""
        at = f"layers.{i}."
        angles = torch.arange(len(u))[:, None] / self.theta ** torch.arange(0, 1, 2 / HEAD_SIZE)

        def heads(n):
            x = self.linear(f"{at}self_attn.{n}_proj", u).view(len(u), -1, HEAD_SIZE)
            name = f"{at}self_attn.{n}_norm"
            x = (self.norm(name, x) if f"{name}.weight" in self.w else x).transpose(0, 1)
            turned = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
            x = x if n == "v" else torch.cat([turned.real, turned.imag], -1)
            return x.repeat_interleave(HEADS // len(x), 0)

        scores = heads("q")[:, -len(residual) :] @ heads("k").mT / HEAD_SIZE**0.5
        attended = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ heads("v")
        a = residual + self.linear(f"{at}self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        u = self.norm(f"{at}post_attention_layernorm", a)
        inner = F.silu(self.linear(f"{at}mlp.gate_proj", u)) * self.linear(f"{at}mlp.up_proj", u)
        return a + self.linear(f"{at}mlp.down_proj", inner)

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * self.w[f"{name}.weight"]


def ngrams_from(chains_for):
    """A stand-in for `NgramDrafter.propose`, which offers `chains_for(a request's tokens)`."""

    def propose(self, requests, seq_slots):
        shape = (len(requests), len(self._ranks), len(self._depths))
        tokens = np.zeros(shape, np.int64)
        scores = np.full(shape, -np.inf, np.float32)
        for row, request in enumerate(requests):
            for rank, chain in enumerate(chains_for(request.tokens)):
                tokens[row, rank], scores[row, rank] = chain
        return tokens, scores

    return propose


def drafts_of(engine, monkeypatch):
    """A list that fills with each text so far, and the tree and scores that were drafted for it."""
    found = []
    core = engines.core_of(engine)
    runner = engines.runner_of(engine)
    largest = core.manifest.signature.largest
    accept = RequestState.accept

    def note(request, output):
        batch = runner._call.batch
        index = batch.seq_slots.index(request.seq_slot)
        runner.executor.device.synchronize()
        row = batch.places[index].row
        tree = {name: part.view(largest)[row] for name, part in runner.buffers._tree.items()}
        paths = [tree["next_flat_tokens"][mask].tolist() for mask in tree["spec_decoding_mask"]]
        scores = engines.drafted_scores(engine, request)
        found.append((request.tokens + output.tokens, paths, scores))
        accept(request, output)

    monkeypatch.setattr(RequestState, "accept", note)
    return found


def accepted_tokens(engine_folder):
    """How many of 160 tokens the engine's draft head guesses, with n-gram drafts off."""
    prompts = [[TURN, *text, TURN] for text in random_prompts([20] * 8)]
    params = redraft.SamplingParams(max_tokens=20, ignore_eos=True, tree_size=8)
    with (
        mock.patch.object(NgramDrafter, "propose", ngrams_from(lambda tokens: [])),
        redraft.Engine(engine_folder) as engine,
    ):
        results = engine.generate(prompts, params)
    return sum(result.stats.accepted_tokens for result in results)


# Each layout has the keys of real files, at tiny sizes.
_LAYER = {
    **{
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN,
        "hidden_act": "silu",
    },
    **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE},
    **{"intermediate_size": INNER, "num_hidden_layers": 1, "rms_norm_eps": 1e-3},
    **{"initializer_range": 0.02, "max_position_embeddings": 2048, "use_cache": True},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False},
    **{"torch_dtype": "float16", "transformers_version": "4.28.1"},
}
_NEWER = _LAYER | {"attention_bias": False, "attention_dropout": 0.0, "rope_scaling": None}
_NEWER |= {"max_window_layers": 36, "sliding_window": None, "use_sliding_window": False}
_SPECULATORS = {
    "speculators_config": {"verifier": {"architectures": [], "name_or_path": "acme/tiny"}},
    **{"speculators_version": "0.4.0", "draft_vocab_size": KEPT, "target_hidden_size": None},
    **{"dtype": "bfloat16", "auto_map": {"": "config.Config"}, "has_no_defaults_at_init": False},
}
AUTHORS = _LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": KEPT}
SPECFORGE = _NEWER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": KEPT}


def nvidia(**changes):
    own = {"eagle_aux_hidden_state_layer_ids": [], "use_mtp_layernorm": False}
    own |= {"use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True}
    own |= {"use_last_layernorm": True, "next_layer_regular": True, "parallel_draft_step": 1}
    own |= {"parallel_draft_heads_num_layers": 1}
    return SPECFORGE | {"mlp_bias": False, "pretraining_tp": 1, "eagle_config": own | changes}


def speculators_eagle3(**layer):
    own = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
    own |= {"embed_requires_grad": False, "norm_before_fc": False, "norm_before_residual": False}
    return _SPECULATORS | own | {"transformer_layer_config": _NEWER | layer}


def dflash(**changes):
    own = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    own |= {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "num_target_layers": LAYERS}
    own |= {"block_size": BLOCK, "layer_types": ["full_attention"] * 2}
    inner = {"mask_token_id": MASK, "target_layer_ids": [0, 3]}
    return _NEWER | own | {"dflash_config": inner | changes}


def speculators_dflash(**layer):
    own = {"architectures": ["DFlashDraftModel"], "speculators_model_type": "dflash"}
    own |= {"block_size": BLOCK, "mask_token_id": MASK, "max_anchors": 3072}
    own |= {"aux_hidden_state_layer_ids": [1, 4], "sliding_window_non_causal": False}
    layer = _NEWER | {"num_hidden_layers": 2} | layer
    return _SPECULATORS | own | {"transformer_layer_config": layer}
