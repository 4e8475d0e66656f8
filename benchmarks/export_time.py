"""How the time to export a model grows with its layers: 2 against 30, at SmolLM2-135M's widths."""

import tempfile
import time
from pathlib import Path

import torch
import transformers

import redraft

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def main():
    transformers.logging.disable_progress_bar()
    seconds = {2: [], 30: []}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for layers in seconds:
            config = transformers.LlamaConfig(num_hidden_layers=layers, **SHAPE)
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(
                scratch / str(layers)
            )
        # The first build pays for torch's imports, and is not counted.
        for turn, layers in enumerate((2, 2, 30, 30, 2)):
            started = time.perf_counter()
            redraft.build(
                scratch / str(layers), scratch / "engine", backend="onnxruntime", quiet=True
            )
            took = time.perf_counter() - started
            print(f"{layers} layers: {took:.1f} s{'' if turn else ' (warm-up)'}", flush=True)
            seconds[layers] += [took] if turn else []
    print(f"30 layers take {sum(seconds[30]) / sum(seconds[2]):.2f} times as long as 2.")


if __name__ == "__main__":
    main()
