"""INT8 layers, dense or 2:4 sparse: their stored form, and the implementations that run it."""
