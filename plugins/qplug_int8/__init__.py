"""The `dense` and `sparse` backends: INT8 weights and activations, without and with 2:4 pruning."""
