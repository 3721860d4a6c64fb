"""The parts of a saved model: its manifest, its folder, its tensor files, its layers and its configs."""
