"""Export formats: compressed-tensors for vLLM and SGLang, and GGUF for llama.cpp and Ollama."""
