"""The `coreml` backend: Core ML packages whose weights are indices into small tables."""
