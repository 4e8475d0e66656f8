"""The tests that run on a GPU where there is one: the Triton kernels, and the torch back end."""

import pytest

from benchmarks.gpu_check.part import HAS_GPU

FILES = (
    "tests/plugins/test_triton_attention.py",
    "tests/plugins/test_triton_quantized.py",
    "tests/plugins/test_triton_experts.py",
    "tests/plugins/test_triton_sampling.py",
    "tests/drafters/test_every_drafter.py",
)
ON_A_GPU = (
    "-k",
    "(triton and not compile) or torch-bigram or torch-model-paged or torch-self-linear",
    "--numprocesses",
    "6",
)
ON_A_CPU = ("-k", "(reads_the_live and ragged) or torch-bigram-paged")


class Tally:
    def pytest_terminal_summary(self, terminalreporter):
        self.outcomes = terminalreporter.stats


def run(scratch):
    flags = ("-q", "--tb=short", f"--basetemp={scratch / 'tests'}")
    status = pytest.main([*FILES, *flags, *(ON_A_GPU if HAS_GPU else ON_A_CPU)], [tally := Tally()])
    failed = [r.nodeid for kind in ("failed", "error") for r in tally.outcomes.get(kind, ())]
    yield {"passed": len(tally.outcomes.get("passed", ())), "failed": failed}
    assert status == 0
