"""Measures GGUF files in llama.cpp, by its own programs."""
