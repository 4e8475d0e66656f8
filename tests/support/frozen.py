"""The folders that each release wrote, under tests/frozen."""

import json
import shutil
from pathlib import Path

from tests.support import engines

RELEASES = [Path(__file__).parents[1] / "frozen" / commit for commit in ("5a870df", "86fea2c")]


# No doc shows these keys of a decoder, which only format 1's manifest had.
_UNDOCUMENTED = {
    f"redraft inspect --json: {graph}.step.decoder.{key}"
    for graph in ("", ".draft_graph")
    for key in (
        *("heads", "kv_heads", "head_size", "qkv_bias", "output_bias"),
        *("qk_norm", "mlp_size", "mlp_bias", "norm_eps", "windows"),
    )
}

# What a release offered, and what took its place. CHANGELOG.md has the steps for the defaults.
_CHANGED = {
    "build takes kv_cache='linear'": "build takes kv_cache=None",
    "redraft build --kv-cache: value, default 'linear'": (
        "redraft build --kv-cache: value, default None"
    ),
    "redraft serve --generation-config: value, default 'openai'": (
        "redraft serve --generation-config: value, default None"
    ),
    "redraft run requires ['folder']": "redraft run requires ['model']",
    "redraft serve requires ['folder']": "redraft serve requires ['model']",
}


def surface_of(release):
    lines = (release / "surface.txt").read_text().splitlines()
    return [_CHANGED.get(line, line) for line in lines if line not in _UNDOCUMENTED]


def expected_of(release):
    return json.loads((release / "expected.json").read_text())


def open_copy(folder, scratch):
    """A copy, since loading a plan writes beside it."""
    backend = engines.DOUBLE if folder.name.startswith(engines.DOUBLE) else None
    return engines.open_engine(shutil.copytree(folder, scratch / folder.name), backend)
