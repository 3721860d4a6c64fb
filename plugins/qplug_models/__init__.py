"""The built-in models: random UNets, transformers and diffusers models, and a user's own function."""
