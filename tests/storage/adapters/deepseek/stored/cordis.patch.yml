# Mine.
# Set aside by `turnlog connect`: []

# Added by `turnlog connect`. `turnlog disconnect` removes these rows.
- {"id": "sessions", "disabled": true}
- {"id": "session-persistence-jsonl", "disabled": true}
- {"id": "session-checkpoint-policy", "disabled": true}
- {"id": "agent-loop", "inject": ["turnlog"]}
- {"insert": [{"id": "turnlog", "name": "/venv/turnlog/adapters/deepseek/plugin.mjs", "config": {"python": "/venv/bin/python"}}, {"id": "turnlog-checkpoint-policy", "name": "@deepseek-ai/dsh-session-checkpoint-policy"}]}
# End of turnlog's rows.
