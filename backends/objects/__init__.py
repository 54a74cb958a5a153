"""turnlog's own layout for object stores, and files behind an fsspec URL."""
