"""The logs that a session has had before its live one: comparing them, going back to one, and freeing them."""
