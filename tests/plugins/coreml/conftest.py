import platform

import pytest

pytest.importorskip("coremltools")


@pytest.fixture(scope="module", autouse=True)
def without_core_ml():
    """The same path on every machine. Tests of the other one call `pretend_macos`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))
        yield
