"""Tokenizers shaped like real ones, in checkpoints that recite."""

import json

import transformers
from tokenizers import AddedToken

import redraft
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from tests.support import engines, tiny

CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
INSTRUCT = "{% for m in messages %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]{% endfor %}"
_PIECES = ["▁", "[", "▁[", "H", "i", "▁H", "▁Hi", "<", "s", ">", "<s"]
_MERGES = [("▁", "["), ("▁", "H"), ("▁H", "i"), ("<", "s"), ("<s", ">")]
LLAMA_IDS = {
    piece: id_
    for id_, piece in enumerate(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]
    )
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def edit_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_llama(folder, kind=transformers.LlamaTokenizer, **settings):
    """Llama 2's kind: it marks spaces with ▁, and falls back to bytes."""
    kind(vocab=LLAMA_IDS, merges=_MERGES, chat_template=INSTRUCT).save_pretrained(folder)
    edit_settings(folder, **settings)
    return folder


def greeter(folder):
    """An engine of that kind, which after "]" writes "▁Hi" for ever."""
    hi = LLAMA_IDS["▁Hi"]
    model = tiny.reciting_model({LLAMA_IDS["<0x5D>"]: hi, hi: hi})
    save_llama(tiny.save(model, folder / "model", tokenizer=False))
    return redraft.Engine(engines.build(folder / "model", folder / "engine", "torch"))


def with_template(folder, template, added=()):
    """A byte tokenizer with `added` tokens, as we load it and as transformers does."""
    theirs = tiny.byte_tokenizer(template)
    theirs.add_tokens([AddedToken(token) if isinstance(token, str) else token for token in added])
    theirs.save_pretrained(folder)
    return Tokenizer(folder), theirs


def chat_ids(theirs, messages):
    return theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
