"""What each release stored. These files never change, and every later release must open them."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples"


def each_sample(name: str):
    """Runs a test once for each release that has a file of this name, given as `sample`."""
    found = sorted(SAMPLES.glob(f"*/{name}"))
    assert found, f"no release has a sample named {name}"
    return pytest.mark.parametrize("sample", found, ids=[it.parent.name for it in found])
