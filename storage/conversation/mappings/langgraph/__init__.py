"""The threads of LangGraph: their stored form, and their messages. Nothing here needs LangGraph.

`forms` stores one serialized value, `patches` what a step changed, `thread` finds checkpoints in a log, and `mapping`
reads the latest one as a conversation.
"""
