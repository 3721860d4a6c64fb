"""SpQR: 3-bit weights in 16 x 16 tiles with 3-bit scales and zero points, and sparse 16-bit outliers."""
