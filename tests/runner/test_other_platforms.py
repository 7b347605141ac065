"""The branches that Windows and macOS take, as far as they can be tried elsewhere."""

import ntpath
import os
from types import SimpleNamespace

import pytest
import torch

from conformance import Domain, Operator
from conformance.runner import provenance
from conformance.search import child_process
from conformance.trial import Trial


def test_a_path_on_another_drive_stays_whole(monkeypatch):
    monkeypatch.setattr(provenance, "os", SimpleNamespace(path=ntpath, sep="\\", curdir=os.curdir))
    assert provenance.path_from(r"D:\project", r"D:\project\tests\test_a.py") == "tests/test_a.py"
    assert provenance.path_from(r"D:\project", r"C:\Temp\empty") == "C:/Temp/empty"
    assert provenance.relative(r"--out=Q:\reports") == "--out=Q:/reports"


@pytest.mark.parametrize(("platform", "forks"), [("linux", 1), ("darwin", 0), ("win32", 0)])
def test_an_isolated_check_forks_only_on_linux(monkeypatch, platform, forks):
    def refuse(work, device, is_forked, script):
        raise LookupError(int(is_forked))

    monkeypatch.setattr(child_process, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(child_process, "Child", refuse)
    trial = Trial(Operator("sin", torch.sin, domain=Domain(input="n")), "cpu", torch.float32)
    with pytest.raises(LookupError, match=str(forks)):
        child_process.run_in_child(trial, print)
