"""The page that the script wrote is complete, and every row of it still holds."""

import pytest
import torch

from tests.distributions import table


@pytest.mark.parametrize("library", table.LIBRARIES)
def test_the_page_counts_every_class_and_most_work(library):
    pytest.importorskip(library)
    rows = table.read_page()[library]
    assert sum(rows.values()) >= 0.85 * len(rows)
    if table.catalogue(library).VERSION in table.PAGE.read_text():
        assert list(rows) == table.exported(library)


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "name"), [(x, name) for x, rows in table.read_page().items() for name in rows]
)
def test_each_row_is_what_a_new_trial_finds(library, name):
    pytest.importorskip(library)
    if name not in table.exported(library):
        pytest.skip("the page is of another release of the library")
    problem = table.problem(library, name, torch.device("cpu"))
    assert (not problem) == table.read_page()[library][name], problem or "it works now: make the page again"
