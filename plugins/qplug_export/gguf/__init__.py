"""Writes GGUF files, for llama.cpp."""
