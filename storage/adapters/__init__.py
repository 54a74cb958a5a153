"""A store as the session storage of other agent SDKs: `openai_agents`, `claude` and `langgraph`."""
