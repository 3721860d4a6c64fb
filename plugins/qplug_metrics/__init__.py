"""The built-in quality measures: of any output, of language models, and of diffusion pipelines."""
