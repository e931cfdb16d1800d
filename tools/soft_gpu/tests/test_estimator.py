import os
import re
import subprocess
import sys


def test_an_estimate_is_near_the_h100s_measured_time():
    environment = os.environ | {"SOFT_GPU_ARCH": "90", "SOFT_GPU_SAMPLE": "8"}
    command = [sys.executable, "-m", "soft_gpu.calibration", "soft_argmin"]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert 0.75 < float(re.search(r"ratio (\S+)", printed)[1]) < 1.25
