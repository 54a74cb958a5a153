"""Rules that mend logs which cannot be read or continued. The codecs and steps stay strict, and know nothing of them.

`mending.mend` is the entry point. It takes a log through four stages:

1. `loading` parses the rows, and `branches` separates those of two writers.
2. The rules edit the list of rows (`log`): `messages`, `turns`, `calls`, `citations`, `replacements`, `updates` and
   `bookkeeping`.
3. `renumbering` gives every row its final seq.
4. `converting` takes the result through the strict steps and rules, and reports whatever they still refuse.

`sendable` checks that a valid log's conversation can be sent to a model. `verify` uses it too.
"""
