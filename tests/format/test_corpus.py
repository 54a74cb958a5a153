"""The reference corpus, read where it lies and after a copy into each local backend."""

import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("through", [None, "jsonl", "zstd", "sqlite"])
def test_every_session_reads_as_the_harness_read_it(corpus, through):
    options = ["--through", through] if through else []
    done = subprocess.run([sys.executable, corpus / "check", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
