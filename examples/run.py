"""Stream an answer, then set its speed beside plain decoding: python examples/run.py [ENGINE]"""

import argparse

import redraft

parser = argparse.ArgumentParser(description="Answer one question, with and without speculation.")
parser.add_argument("engine", nargs="?", default="engines/demo")
arguments = parser.parse_args()

question = "Why is the sky blue?"
chat = [{"role": "user", "content": question}]

with redraft.Engine(arguments.engine) as engine:
    print(f"> {question}")
    for chunk in engine.stream(chat, redraft.SamplingParams(max_tokens=128)):
        print(chunk.text, end="", flush=True)
    print("\n")

    results = {
        name: engine.generate([chat], redraft.SamplingParams(max_tokens=128, tree_size=size))[0]
        for name, size in (("plain", 1), ("speculative", None))
    }

for name, done in results.items():
    speed, per_step = done.stats.tokens_per_second, done.stats.tokens_per_step
    print(f"{name:>11}: {speed:6.1f} tokens/s, {per_step:.2f} tokens per step")
print("The same text:", results["plain"].text == results["speculative"].text)
