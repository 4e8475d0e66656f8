"""What a release offered to programs is still offered. The surface may only grow."""

import pytest

from tests.support import surface
from tests.support.frozen import RELEASES, surface_of

ENGINE, CHECKPOINT = RELEASES[0] / "engines" / "onnxruntime-redrafter", RELEASES[0] / "checkpoint"


def check_promises(today, of_the_server):
    for release in RELEASES:
        lines = surface_of(release)
        promised = [line for line in lines if line.startswith(("GET ", "POST ")) == of_the_server]
        assert len(promised) > 150
        assert [line for line in promised if line not in today] == []


def test_every_released_name_signature_flag_and_key_is_still_there(tmp_path):
    check_promises(surface.describe_library(ENGINE, CHECKPOINT, tmp_path), of_the_server=False)


def test_every_released_route_is_still_there():
    pytest.importorskip("fastapi", reason="needs the server's packages")
    check_promises(surface.describe_server(ENGINE), of_the_server=True)
