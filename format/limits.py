"""Sizes past which input is refused, so that memory stays bounded whatever a file holds."""

MIB = 1 << 20

MAX_HEADER_BYTES = 1 * MIB
MAX_ROW_BYTES = 128 * MIB
MAX_ZSTD_WINDOW_BYTES = 128 * MIB
MAX_ATTACHMENT_BYTES = 4096 * MIB
MAX_ZIP_ENTRY_BYTES = 4096 * MIB
MAX_NESTING = 200

# The largest integer that JavaScript, and so the harness, holds exactly.
MAX_SAFE_INTEGER = 2**53 - 1
