"""Attention without a mask, with both of its products in INT8. `reference.py` defines the arithmetic."""
