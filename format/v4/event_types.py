"""The event types that this build knows, declared here and nowhere else. `docs/event-types.md` is made from them."""

SURFACE = {
    "system/message": "The system prompt or, after the first, a change to it.",
    "developer/message": "Instructions from the harness, such as tools added or removed.",
    "user/message": "Input for the model, from a person or from a plugin.",
    "assistant/message": "The model's answer, with the stream that it arrived as.",
    "tool/result": "What a tool call gave, or a shorter replacement for it.",
}
LIFECYCLE = {
    "turn/start": "Opens a turn. Turns count from 1.",
    "turn/end": "Closes the turn, with a reason.",
    "step/start": "Opens a step: one request to the model and its tool calls. Steps count from 1 in each turn.",
    "step/end": "Closes the step once every call has its result.",
    "tool/call": "A call that the model asked for has started.",
    "assistant/attempt": "A stream that produced no message.",
    "request/header": "The model, its settings and its tools from here on.",
    "request/context": "What is known of the model, such as its context window.",
    "tool/ptc-dispatch-start": "Code run by a tool calls another tool.",
    "tool/ptc-dispatch": "The outcome of such a call.",
    "llm/retry": "A failed request will be tried again.",
    "llm/retry-started": "The retry has begun.",
    "session/title": "The session's title.",
    "session/title-llm-request": "The request by which a model was asked for a title.",
    "command/run": "The user ran a command.",
    "command/done": "The outcome of a command.",
    "compaction/start": "Summarising of earlier messages begins.",
    "compaction/summary": "The summary, and the messages that it stands for.",
    "compaction/end": "Summarising is over.",
    "compaction/prune": "Messages that are about to be shortened.",
    "session/end-seed": "The log was resumed here or, with `inherited`, forked. Only resume and fork write it.",
}
OTHER_CHECKED = {
    "agent/inbox/spliced": "A change to the queue of pending input.",
    "team/message/queued": "A message for another agent of a team.",
    "image/offload": "Images in earlier messages that are no longer sent to the model.",
    "subagent/catalog": "One of the session's subagents.",
    "session-log-deepseek/delivery-accepted": "How much of the log has been uploaded.",
}
UNCHECKED = {
    "action-cards/decision": "What became of an offer that an answer made.",
    "agent-preset/selected": "The agent preset in use.",
    "agent/retry": "A failed turn goes on, with no new input.",
    "approval/asked": "The user was asked to approve a call.",
    "approval/decided": "The answer to that.",
    "approval/policy": "When the user is asked.",
    "deliverables/presented": "Results were presented to the user.",
    "feedback/message-delete": "A rating of a message was withdrawn.",
    "feedback/message-put": "A message was rated.",
    "feedback/record": "Feedback in the user's words.",
    "goal/change": "The session's goal changed.",
    "hook/invoked": "A hook was called.",
    "hook/result": "What the hook decided.",
    "job/registered": "A background job began.",
    "job/settled": "A background job ended.",
    "model/selection": "The model that the user chose.",
    "permission/preset": "The permission preset in use.",
    "plan/mode": "Plan mode was switched on or off.",
    "sandbox/mode": "What the sandbox allows.",
    "schedule/change": "A scheduled prompt was made, removed or sent.",
    "subagent-name/bound": "A subagent was given a name.",
    "subagent/descriptor": "How this subagent was started.",
    "subagent/model-selection-policy": "The models that subagents may use.",
    "team/member": "The state of a team's member.",
    "team/message/delivered": "A team message arrived.",
    "team/mode": "Teamwork was switched on or off.",
    "team/task": "The state of a team's task.",
    "todo/write": "The agent's list of things to do.",
    "tool-workflow/agent-end": "An agent of a workflow ended.",
    "tool-workflow/agent-start": "An agent of a workflow began.",
    "tool-workflow/run-end": "A workflow ended.",
    "tool-workflow/run-start": "A workflow began.",
    "web/deepseek-search-llm-request": "The request behind a web search.",
    "working-directory/change": "The working directory changed. Later releases disregard it.",
    "workspace-root/change": "The session works in `cwd` from here on. Its project stays that of the header.",
    "workspace/changes": "Changes to the workspace's files.",
}
# turnlog's own ignorable events. The first leaves a turn open on purpose, and the second takes it up again.
PAUSE = "plugin:turnlog/pause"
UNPAUSE = "plugin:turnlog/unpause"
PIECE = "plugin:turnlog/piece"  # A third has the next part of an answer that is still arriving.

GROUPS = {
    "Messages": SURFACE,
    "Lifecycle": LIFECYCLE,
    "Other types with rules": OTHER_CHECKED,
    "Types whose payload may be anything": UNCHECKED,
}
SURFACE_TYPES = frozenset(SURFACE)
KNOWN_TYPES = frozenset(kind for group in GROUPS.values() for kind in group)
