"""The plugin's child process: `python -m turnlog.adapters.deepseek HOME`. It ends when its input does."""

import logging
import os
import signal
import sys
from contextlib import closing, nullcontext

import turnlog
from turnlog.adapters.deepseek import pipe
from turnlog.adapters.deepseek.connecting import open_store
from turnlog.adapters.deepseek.server import Server
from turnlog.adapters.deepseek.visibility import Visibility
from turnlog.home import Home


def main(home: Home) -> None:
    """Serve the store that the home is connected to."""
    # A signal to the harness's process group reaches us too, and the harness still has its last events to store.
    for name in {"SIGINT", "SIGTERM", "SIGHUP"}.intersection(signal.Signals.__members__):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    # Whatever a library prints must stay out of the protocol.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    logging.basicConfig(format="turnlog: %(message)s")
    # A write gives up the interpreter's lock many times, and each time waits this long if a read is under way.
    sys.setswitchinterval(0.001)
    try:
        with (
            home.marked_running(),
            open_store(home) as store,
            nullcontext() if home.uses_own_folder else turnlog.open(home.folder_settings(home.backup)) as cache,
            closing(Server(store, cache, Visibility(store, home))) as server,
        ):
            pipe.serve(sys.stdin.buffer, answers, server.answer)
    except turnlog.TurnlogError as error:
        sys.exit(str(error))
    # Skip the interpreter's teardown, which a read that is still sending to a dead harness would disturb.
    os._exit(0)


if __name__ == "__main__":
    main(Home(sys.argv[1]))
