"""The plugin's child process: `python -m turnlog.adapters.deepseek HOME`. It ends when its input does."""

import logging
import os
import signal
import sys

import turnlog
from turnlog.adapters.deepseek import pipe
from turnlog.adapters.deepseek.home import Home
from turnlog.adapters.deepseek.server import Server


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
        with home.open_store() as store, home.open_sessions() as sessions:
            pipe.serve(sys.stdin.buffer, answers, Server(store, sessions).answer)
    except turnlog.TurnlogError as error:
        sys.exit(str(error))
    # Skip the interpreter's teardown, which a read that is still sending to a dead harness would disturb.
    os._exit(0)


if __name__ == "__main__":
    main(Home(sys.argv[1]))
