"""Logs stored as zstd frames: compressing a batch, and reading frames back."""
