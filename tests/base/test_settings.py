import json
from dataclasses import asdict, fields
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbda.errors import InputError
from bbda.settings.adaptation import IterLNLSettings, UniversalSettings
from bbda.settings.serving import ServeSettings

VALUES = [None, True, -1, 0, 3, 10**40, 0.5, np.nan, np.inf, "", "x", "~x/y", [1], ["a"], {}]


@pytest.mark.parametrize("kind", [IterLNLSettings, UniversalSettings, ServeSettings])
def test_any_value_is_refused_by_name_or_can_be_saved(kind):
    for field in fields(kind):
        for value in VALUES:
            try:
                made = kind(**{field.name: value})
            except InputError as error:
                assert f"--{field.name.replace('_', '-')}" in str(error)
            else:
                json.dumps(asdict(made), allow_nan=False, default=Path.as_posix)
                assert kind(**asdict(made)) == made


def test_values_are_converted_but_never_reinterpreted():
    made = IterLNLSettings(seed=np.int64(3), gamma=np.float32(0.5), epochs=2, without="graph")
    assert (
        json.dumps([made.seed, made.gamma, made.epochs, made.without]) == '[3, 0.5, 2.0, ["graph"]]'
    )
    for options in ({"seed": True}, {"seed": 1.5}, {"force": 1}, {"query_budget": 0.1}):
        with pytest.raises(InputError, match="must be"):
            IterLNLSettings(**options)


@settings(derandomize=True, database=None, deadline=None)
@given(tenths=st.integers(1, 1000), images=st.integers(1, 10**6))
def test_a_share_of_the_images_is_rounded_down_exactly(tenths, images):
    budget = UniversalSettings(query_budget=f"{tenths / 10}%").images_to_send(images)
    assert budget == int(Fraction(tenths, 1000) * images)


@pytest.mark.parametrize("budget", [0, -5, "0%", "101%", "1,000", "0.1", "ten"])
def test_an_unclear_budget_is_refused(budget):
    with pytest.raises(InputError, match="such as 500"):
        UniversalSettings(query_budget=budget)
