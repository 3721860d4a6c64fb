"""Gathers what backends want to know about their layers' inputs."""

from qplug.compress.calibration.gather import gather_statistics
from qplug.compress.calibration.source import calibration_for

__all__ = ["calibration_for", "gather_statistics"]
