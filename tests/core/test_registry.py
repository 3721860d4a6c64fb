import shutil

from qplug.registry import METRICS, plugin_names


def test_a_plugin_is_found_as_soon_as_it_is_installed_and_no_longer_than_that(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert "late" not in plugin_names(METRICS)
    (package := tmp_path / "late-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: late\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[qplug.metrics]\nlate = late\n")
    assert "late" in plugin_names(METRICS)
    shutil.rmtree(package)
    assert "late" not in plugin_names(METRICS)
