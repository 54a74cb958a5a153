"""A store as the session storage of other agent SDKs: `openai_agents` and `claude`."""
