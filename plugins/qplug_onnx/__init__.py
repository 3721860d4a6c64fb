"""Exports models to ONNX, and measures them in ONNX Runtime."""
