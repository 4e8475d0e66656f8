"""Tiny random checkpoints saved by transformers, and drafters that guess them well or badly."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import save_drafter
from redraft.models.drafters.redrafter import ReDrafter, ReDrafterConfig

# Ids 0 to 255 are the bytes. The model's vocabulary is padded past the tokenizer's.
WORDS = {256: "hello", 257: " world"}
END, TURN, VOCAB_SIZE, HIDDEN = 258, 259, 288, 64
MAX_SEQ_LEN = 64
TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}<turn>"
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}


def byte_tokenizer(template=TEMPLATE):
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible}
    vocab |= {chr(256 + i): byte for i, byte in enumerate(hidden)}
    vocab |= {spell.pre_tokenize_str(word)[0][0]: token for token, word in WORDS.items()}
    inner = Tokenizer(models.BPE(vocab, []))
    inner.pre_tokenizer, inner.decoder = spell, decoders.ByteLevel()
    inner.add_special_tokens(["<end>", "<turn>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=template
    )


@torch.no_grad()
def random_model(family="llama", seed=0, **changes):
    """Its next token depends mostly on the last one, so a drafter is right often but not always."""
    config = transformers.AutoConfig.for_model(family, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    rng = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=rng)
        if name == "model.norm.weight":
            weight.copy_(noise * 2.5 / len(weight) ** 0.5)
        elif "norm" in name:
            weight.copy_(1 + 0.3 * noise)
        elif "embed" in name or "lm_head" in name:
            weight.copy_(noise)
        elif "bias" in name:
            weight.copy_(0.15 * noise)
        else:
            gain = 0.25 if "o_proj" in name or "down_proj" in name else 1.2
            weight.copy_(noise * gain / weight.shape[1] ** 0.5)
    return model


@torch.no_grad()
def reciting_model(successors=()):
    """A model that always follows token t with t + 1, or with what `successors` names."""
    model = random_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(0.25)
    model.lm_head.weight.zero_()
    following = {token: (token + 1) % VOCAB_SIZE for token in range(VOCAB_SIZE)} | dict(successors)
    for token, successor in following.items():
        model.lm_head.weight[successor] += model.model.embed_tokens.weight[token]
    return model


@torch.no_grad()
def blurred(model):
    """A draft model that is often right: the model, with its first layer's attention damped."""
    draft = copy.deepcopy(model)
    draft.model.layers[0].self_attn.o_proj.weight.mul_(0.2)
    return draft


def save(model, folder, tokenizer=True, **options):
    model.save_pretrained(folder, **options)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def bigram_drafter(model, sharpness=1.0):
    """The model less its layers. A negative `sharpness` guesses the least likely tokens."""
    vocab_size, size = model.lm_head.weight.shape
    drafter = ReDrafter(ReDrafterConfig(vocab_size, size, size, 1, True, vocab_size))
    for weight in drafter.parameters():
        weight.zero_()
    # SiLU is the identity far above zero, so the state is the embedding plus a constant.
    drafter.rnn_w.weight.copy_(torch.eye(size))
    drafter.rnn_u.bias.fill_(16)
    drafter.input_proj.weight[:, size:] = torch.eye(size)
    drafter.input_proj.bias.fill_(-16)
    drafter.head.weight.copy_(model.lm_head.weight * model.model.norm.weight * sharpness)
    return drafter


def save_bigram_drafter(model, folder, sharpness=1.0):
    save_drafter(bigram_drafter(model, sharpness), folder, Provenance())
    return folder


def random_prompts(lengths, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=rng).tolist() for length in lengths]


def save_random_drafter(model, folder):
    """With the parts of a trained one."""
    size = model.config.hidden_size
    config = ReDrafterConfig(model.config.vocab_size, size, size, 2, True, 4096)
    save_drafter(ReDrafter(config), folder, Provenance(), compact=True)
    return folder
