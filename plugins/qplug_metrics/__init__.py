"""The built-in quality measures: of any output, classifiers, encoders, language models and pipelines."""
