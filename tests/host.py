"""What the machine that runs the tests can do."""

import pathlib
import platform
import shutil
import sys

import pytest

needs_compiler = pytest.mark.skipif(
    not (platform.machine() == "x86_64" and sys.platform == "linux" and shutil.which("g++")),
    reason="needs g++ on x86-64 Linux",
)


def cpu_has(feature):
    return feature in pathlib.Path("/proc/cpuinfo").read_text().split()
