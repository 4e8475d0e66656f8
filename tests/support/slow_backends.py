"""Running a test on every back end, while `make test` runs it on only some."""

import pytest

from tests.support import engines


def backend_params(*values, quick, omit=()):
    """Params of a back end's name and then `values`. Those of the names in `quick` are not slow."""
    params = []
    for entry in engines.BACKENDS:
        entry = pytest.param(entry) if isinstance(entry, str) else entry
        (name,) = entry.values
        if name not in omit:
            marks = entry.marks if name in quick else [*entry.marks, pytest.mark.slow]
            params.append(pytest.param(name, *values, marks=marks))
    return params
