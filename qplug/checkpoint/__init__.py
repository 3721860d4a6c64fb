"""Saves and loads a model. `folder` and `manifest` import no torch."""
