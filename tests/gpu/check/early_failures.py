"""A pytest plugin that shows each failure at once, as a run that is cut off has no summary."""

import os

import pytest


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:  # workers' reports come here too
        print(f"\n{report.longreprtext}\n{report.capstderr}", flush=True)
