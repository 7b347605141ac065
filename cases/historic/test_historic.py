"""The default profile finds every historic fault in its operator's ordinary domain."""

import pytest

from cases.historic.faults import CHARGES, FAULTS, put_on_trial
from cases.historic.rebuild import RIGHT
from cases.historic.write_page import PAGE


def test_all_28_are_charged_and_listed():
    assert FAULTS.keys() == CHARGES.keys()
    faults = {name.partition(".")[0] for name in FAULTS}
    assert len(faults) == 28
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in faults if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", CHARGES)
def test_found(name):
    assert FAULTS[name].domain is RIGHT[FAULTS[name].name].domain
    result, finding = put_on_trial(name)
    assert result.verdict == "fail" and finding, str(result)
