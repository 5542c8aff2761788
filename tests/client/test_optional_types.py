import sys
import types

import numpy as np
import pandas as pd

import mixwell as mx
from mixwell.modeling.fingerprint import fingerprints
from mixwell.optional_types import is_of


def test_only_the_named_classes_match():
    assert is_of(pd.Series([1.0]), "pandas", "DataFrame", "Series")
    assert not is_of(pd.Series([1.0]), "pandas", "DataFrame") and not is_of([1.0], "no_such_library", "List")


def test_a_library_that_another_thread_is_importing_does_no_harm(monkeypatch):
    model = mx.Model(lambda a, y: -((y - a) ** 2).sum(), {"a": mx.real()}, {"y": np.zeros(3)})
    expected = list(fingerprints([model.with_data(y=[1.0, 2.0])]))
    for name in "pandas", "xarray", "scipy.sparse":
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert list(fingerprints([model.with_data(y=[1.0, 2.0])])) == expected
