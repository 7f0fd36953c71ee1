"""Helpers that tests in every folder share."""

import json
import os
from typing import NamedTuple

import pytest


def require(available, reason):
    """Skip where a user's machine lacks a real part; in CI the part must be there."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class Outcome(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)
