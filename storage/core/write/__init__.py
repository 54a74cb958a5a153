"""Changing a session: appending to it, making or replacing its log, and deleting it."""
