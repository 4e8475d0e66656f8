"""The reference attention."""

import torch

from redraft.plugins.attention import attend_to


def test_many_rows_in_bf16_attend_as_they_do_in_fp32():
    generator, rows, width = torch.Generator().manual_seed(0), 128, 20
    query = torch.randn(rows, 6, 1, 16, generator=generator).bfloat16()
    cache = torch.randn(rows, 4, 2 * width, 16, generator=generator).bfloat16()
    mask = torch.arange(width) <= torch.randint(width, (rows, 1, 1, 1), generator=generator)
    given = (query, *cache[:, :, :width].chunk(2, dim=1))
    expected = attend_to(*(part.float() for part in given), mask, None, None)
    found = attend_to(*given, mask, None, None)
    torch.testing.assert_close(found.float(), expected, atol=2**-5, rtol=0)
