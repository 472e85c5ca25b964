import os
import signal

import pytest
from support import PATIENCE, Origin, Scratch, commands_in, wait_until

# Ray reads these on import, and its processes inherit them.
os.environ |= {
    # Without this Ray opens a socket towards a public DNS server, to learn its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_raylet_start_wait_time_s": str(PATIENCE),
    "NO_PROXY": "*",
}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The working directory, with an origin. No command may outlive a test."""
    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(2 * PATIENCE)
    with Origin() as origin:
        yield Scratch(tmp_path, origin)
        signal.alarm(0)
        wait_until(lambda: not commands_in(tmp_path))
