"""The experts' Triton kernel against the reference: on a GPU, or else under the interpreter."""

import pytest
import torch

from redraft.plugins.ops import experts
from redraft.plugins.ops.quantized import quantize

pytest.importorskip("redraft.plugins.triton.experts")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNT, WIDTH, SIZE = 6, 96, 64


def matrices(rows, columns, precision, rng):
    weight, bias = (torch.randn(COUNT * rows, *s, generator=rng) / 8 for s in ([columns], []))
    if precision == "fp4":
        codes = torch.randint(256, (COUNT * rows, columns // 2), generator=rng, dtype=torch.uint8)
        parts = codes, torch.rand(COUNT * rows, columns // 32, generator=rng) / 16
    else:
        parts = quantize(weight, precision, torch.float32, 32) if precision else (weight, None)
    on_device = (x if x is None else x.to(DEVICE) for x in (*parts, bias))
    return experts.ExpertMatrices(*on_device, precision).split(COUNT)


@pytest.mark.parametrize(
    ("precision", "tokens"),
    [("", 1), ("", 90), ("int8", 19), ("fp8", 3), ("int4", 19), ("fp4", 1), ("fp4", 19)],
)
def test_it_matches_the_reference_and_reads_no_idle_expert(precision, tokens):
    rng = torch.Generator().manual_seed(0)
    first, second = matrices(2 * SIZE, WIDTH, precision, rng), matrices(WIDTH, SIZE, precision, rng)
    x, logits = (torch.randn(tokens, n, generator=rng).to(DEVICE) for n in (WIDTH, COUNT))
    logits[:, 0] += 9  # so that one expert's tokens fill more than a tile
    logits[:, 2] = -torch.inf
    first.bias[2] = torch.nan
    best, chosen = logits.topk(2)
    operands = (
        x,
        chosen,
        (best / 9).softmax(-1),
        first,
        second._replace(bias=None),
        experts.GatedActivation(),
    )
    torch.testing.assert_close(experts.fused(*operands), experts.one_by_one(*operands))
