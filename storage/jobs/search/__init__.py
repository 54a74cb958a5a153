"""The search job. `said` finds the text of messages, and `everything` searches all the rest for `backups`."""
