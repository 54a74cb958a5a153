"""What is known of the logs that a session has had: their fingerprints, the manifest, and the backups."""
