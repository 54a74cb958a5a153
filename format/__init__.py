"""The log format, versions 0 to 4: headers, events, the steps between versions, and repairs. No I/O."""
