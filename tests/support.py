"""Helpers that tests in every folder share."""

import os

import pytest


def require(available, reason):
    """Skip where a user's machine lacks a real part; in CI the part must be there."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
