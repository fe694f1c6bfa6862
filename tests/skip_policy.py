"""A pytest plugin: when $CI is set, a skip is a failure, so that a missing data set or tool is noticed.

The exception is a skip whose reason starts with "system limit:", for a privilege or a platform feature that
no installation can provide.
"""

import os

import pytest


def fail_if_skipped(report):
    """Return `report`, turned into a failure if it is a skip that CI does not allow."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("system limit:"):
            report.outcome, report.longrepr = "failed", f"CI does not allow this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
