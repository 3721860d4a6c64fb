"""What a language model's blocks do between their linear layers: norms, gates and attention."""
