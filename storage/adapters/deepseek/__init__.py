"""Makes DeepSeek Harness itself keep its sessions in a turnlog store. `docs/deepseek-harness.md` describes it.

`connect` names `start.mjs` in the home's patch file, and that loads `plugin.mjs`. The plugin starts this package as a
child process, and passes it every request for a session.
"""

from turnlog.adapters.deepseek.checking import Status, status
from turnlog.adapters.deepseek.connecting import Switch, connect, connected_store, disconnect

__all__ = ["Status", "Switch", "connect", "connected_store", "disconnect", "status"]
