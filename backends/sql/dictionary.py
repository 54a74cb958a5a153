"""The zstd dictionary for small blocks: the text that small appends have in common, with the most frequent last.

It is part of schema 3, so not one byte of it may ever change.
"""

DICTIONARY = (
    b'{"type":"claude-agent/entries","seq":1,"time":1800000000000,"data":{"entries":[{"parentUuid":"",'
    b'"isSidechain":false,"userType":"external","cwd":"/","sessionId":"","version":"","gitBranch":"",'
    b'"type":"user","message":{"role":"user","content":[{"tool_use_id":"toolu_","type":"tool_result"}],'
    b'"usage":{"input_tokens":1,"cache_creation_input_tokens":0,"cache_read_input_tokens":0,'
    b'"output_tokens":1}},"uuid":"","timestamp":"\n'
    b'{"type":"function_call","call_id":"call_","name":"","arguments":"{\\"","status":"completed"},'
    b'{"type":"function_call_output","call_id":"call_","output":"\n'
    b'{"type":"openai-agents/items","seq":1,"time":1800000000000,"data":{"items":[{"id":"msg_",'
    b'"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"",'
    b'"annotations":[]}]}]},"ignorable":true}\n'
    b'{"type":"openai-agents/items","seq":1,"time":1800000000000,"data":{"items":[{"role":"user",'
    b'"content":""}]}}\n'
    b'{"type":"system/message","seq":1,"time":1800000000000,"data":{"turn":1,"step":1,"message":{"id":"",'
    b'"role":"system","source":{"kind":"system-prompt"},"content":[{"type":"text","text":"You are\n'
    b'{"id":"call_","name":"","arguments":"{\\"","type":"tool-call"}]},"stream":[]},"surfaceOp":"append"}\n'
    b'{"type":"tool/call","seq":1,"time":1800000000000,"data":{"turn":1,"step":1,"callId":"call_","name":"",'
    b'"arguments":"{\\""}}\n'
    b'{"type":"tool/result","seq":1,"time":1800000000000,"data":{"turn":1,"step":1,"message":{"id":"",'
    b'"role":"tool","source":{"kind":"tool","callId":"call_"},"content":[{"type":"text","text":""}],'
    b'"toolCallId":"call_","isError":false}},"sourceEventSeqs":[1],"surfaceOp":"append"}\n'
    b'{"type":"assistant/message","seq":1,"time":1800000000000,"data":{"turn":1,"step":1,"message":{"id":"",'
    b'"role":"assistant","source":{"kind":"model","provider":"unknown","model":"unknown"},'
    b'"content":[{"type":"text","text":""}]},"stream":[],"usage":{"inputTokens":1,"outputTokens":1,'
    b'"cacheReadTokens":1}},"surfaceOp":"append"}\n'
    b'{"type":"step/end","seq":1,"time":1800000000000,"data":{"turn":1,"step":1}}\n'
    b'{"type":"turn/end","seq":1,"time":1800000000000,"data":{"turn":1,"reason":{"kind":"completed"}}}\n'
    b'{"type":"session/end-seed","seq":1,"time":1800000000000,"data":{}}\n'
    b'{"type":"turn/start","seq":1,"time":1800000000000,"data":{"turn":1}}\n'
    b'{"type":"step/start","seq":1,"time":1800000000000,"data":{"turn":1,"step":1}}\n'
    b'{"type":"user/message","seq":1,"time":1800000000000,"data":{"id":"","role":"user",'
    b'"source":{"kind":"user"},"content":[{"type":"text","text":""}]},"surfaceOp":"append"}\n'
)
