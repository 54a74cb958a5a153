# Mine.

# Added by `turnlog connect`. `turnlog disconnect` removes these rows.
- {"id": "sessions", "disabled": true}
- {"id": "session-persistence-jsonl", "disabled": true}
- {"id": "session-checkpoint-policy", "disabled": true}
- {"id": "agent-loop", "inject": ["turnlog"]}
- {"insert": [{"id": "turnlog", "name": "./turnlog/start.mjs", "config": {"plugin": "/venv/turnlog/adapters/deepseek/plugin.mjs", "python": "/venv/bin/python"}}, {"id": "turnlog-checkpoint-policy", "name": "@deepseek-ai/dsh-session-checkpoint-policy"}]}
# End of turnlog's rows.
