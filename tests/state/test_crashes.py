import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs fork and waitid")
def test_no_effect_happens_twice_and_nothing_acknowledged_is_lost_under_kills_and_races():
    script = Path(__file__).with_name("crashing.py")
    result = subprocess.run([sys.executable, script, "20"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout[:9]) == (0, "20 kills:"), result.stderr
