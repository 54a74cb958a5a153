"""Read-only stores for the forms in which people share sessions: one log file, an export zip, or that zip unpacked.

`backend` presents any of them as a store, through the files of a `bundle`. `layout` has the names in an export, and
`archive` reads and writes the zip. `remote` is the bundle behind an fsspec URL.
"""
