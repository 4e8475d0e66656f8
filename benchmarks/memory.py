"""Peak memory of a build and of a running engine, against 1.3 times the weights plus 1 GB.

Linux only. Each part runs in a process of its own, so a TensorRT compile's is left out.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

PEAK = "print(next(s for s in open('/proc/self/status') if s.startswith('VmHWM')).split()[1])"
BUILD = "redraft.build(sys.argv[1], sys.argv[2], quiet=True, **json.loads(sys.argv[3]))"
RUN = "redraft.Engine(sys.argv[1]).generate([[*range(200)]], redraft.SamplingParams(max_tokens=16))"


def measure(statement, *arguments):
    started, script = time.perf_counter(), f"import json, sys, redraft; {statement}; {PEAK}"
    kilobytes = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return int(kilobytes) * 1024 / 1e9, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    options = json.dumps({"backend": arguments.backend, "quantize": arguments.quantize})
    peaks = {"build": measure(BUILD, arguments.model, arguments.out, options)}
    if arguments.backend != "tensorrt":
        peaks["run, with the cache that it touches"] = measure(RUN, arguments.out)
    weights = sum(path.stat().st_size for path in arguments.out.iterdir()) / 1e9
    limit = 1.3 * weights + 1
    print(f"weights {weights:.2f} GB, limit {limit:.2f} GB")
    for name, (peak, seconds) in peaks.items():
        print(f"{name}: peak {peak:.2f} GB, {peak / limit:.2f} of the limit, {seconds:.0f} s")


if __name__ == "__main__":
    main()
