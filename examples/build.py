"""Build an engine: python examples/build.py [MODEL [OUT]] [--backend NAME]"""

import argparse

import redraft

parser = argparse.ArgumentParser(description="Build an engine for the best back end here.")
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("out", nargs="?", default="engines/demo")
parser.add_argument("--backend", default="auto", help="tensorrt, onnxruntime or torch")
arguments = parser.parse_args()

redraft.build(arguments.model, arguments.out, backend=arguments.backend, max_seq_len=1024)
