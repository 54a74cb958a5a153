"""Makes DeepSeek Harness itself keep its sessions in a turnlog store. `docs/deepseek-harness.md` describes it.

`connect` names `plugin.mjs` in the home's patch file. The harness loads that plugin, which starts this package as a
child process and passes it every request for a session.
"""

from turnlog.adapters.deepseek.connecting import Switch, connect, connected_store, disconnect

__all__ = ["Switch", "connect", "connected_store", "disconnect"]
