"""Measures turnlog beside the official DeepSeek Harness. Run `python -m benchmarks --help` from a checkout."""
