"""One owner's view of a store, for `Store.scoped`.

The view is a backend around the real one, so whatever is built on a backend is scoped without knowing it. `backend`
has the required calls, `abilities` the optional ones, and `attachments` decides which contents are the owner's.
"""
