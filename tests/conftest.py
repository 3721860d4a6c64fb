import gc
from pathlib import Path

import pytest
import torch

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Imports and torch make objects by the million, and few of them are garbage in cycles.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no process is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("manual") is None)


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Each `gc.collect()` would otherwise spend a second on the libraries' own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """Third-party reference files, which are kept beside the checkout and not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data in ../shared/data is absent")
    return SHARED_DATA
