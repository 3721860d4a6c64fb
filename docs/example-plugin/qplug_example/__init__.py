"""A backend, a model and a metric for qplug, to copy from."""
