"""Finding a text wherever a store has it, and taking it out for good.

`walk` gives every string of a log, and `spellings` the ways in which a string can hide a text. `grep --backups` uses
both. `texts` replaces what they find, and `redact` does that to a whole session. `replace` swaps logs without keeping
the originals, for `redact` and for `rewrite`. `compare` recognises an original in another store.
"""
