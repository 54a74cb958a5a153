"""A store for the session logs of agent harnesses."""
