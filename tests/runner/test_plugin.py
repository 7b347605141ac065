"""Plain pytest in a user's repository."""

from xml.etree import ElementTree

from tests.runner.project import Project, verdicts

UNAWARE = """
import sys

def test_untouched():
    assert not {"torch", "numpy", "conformance"} & set(sys.modules)
"""


def test_an_unused_plugin_changes_nothing_beside_a_folder_of_our_name(tmp_path):
    project = Project(tmp_path)
    project.write("conformance/__init__.py", "OWNER = 'the user'\n")
    own = "\ndef test_own():\n    import conformance\n    assert conformance.OWNER\n"
    project.write("test_unaware.py", UNAWARE + own)
    before = set(tmp_path.iterdir())
    quiet = "pytest -q -p no:cacheprovider -p no:benchmark"
    with_plugin = project.run(quiet, status=0, PYTHONDONTWRITEBYTECODE="1").stdout
    assert set(tmp_path.iterdir()) == before
    without = project.run(f"{quiet} -p no:gradconform", status=0).stdout
    assert with_plugin.rpartition(" in ")[0] == without.rpartition(" in ")[0]

    assert "hides gradconform's" in project.run("pytest --gradconform", status=4).stderr
    project.write("test_unaware.py", "def test_nothing():\n    pass\n")
    assert "Nothing was checked" in project.run("gradconform run . -j 1", status=1).stdout


def test_settings_do_not_disturb_a_run_of_other_tests(tmp_path):
    project = Project(tmp_path)
    settings = '[tool.gradconform]\nout = "reports"\ndevices = ["cpu"]\ntimeout = 0.01\n'
    project.write("pyproject.toml", settings)
    slow = "import sys, time\ndef test_slow():\n    time.sleep(0.1)\n"
    project.write("test_other.py", slow + "    assert 'torch' not in sys.modules\n")
    assert "= gradconform =" not in project.run("pytest", status=0).stdout
    assert not (tmp_path / "reports").exists()

    project.write("pyproject.toml", settings + "sead = 1\n")
    (line,) = project.run("pytest", status=4).stderr.strip().splitlines()
    assert "pyproject.toml" in line
    assert "did you mean 'seed'?" in line


def test_reports_and_known_failures_work_with_and_without_xdist(tmp_path):
    project = Project(tmp_path, "mixed_checks.py")
    settings = '[tool.gradconform]\nout = "gate"\nprofile = "quick"\ndtypes = ["float32"]\n'
    project.write("pyproject.toml", settings)
    stdout = project.run("pytest mixed_checks.py --junit-xml junit.xml", status=1).stdout
    assert "1 failed, 1 passed, 2 skipped" in stdout
    expected = {("lopsided", "float32"): "fail", ("square", "float32"): "skipped"}
    assert verdicts(project.stored("gate")) == expected
    (failure,) = ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    assert "gradconform replay lopsided" in failure.text

    project.run("gradconform known", status=0)
    assert "2 passed, 2 skipped" in project.run("pytest mixed_checks.py -n 1", status=0).stdout
    assert verdicts(project.stored("gate")) == expected | {("lopsided", "float32"): "known"}


def test_a_stale_entry_fails_only_a_strict_run(tmp_path):
    project = Project(tmp_path)
    project.write("test_other.py", "def test_other():\n    pass\n")
    entry = 'op = "a"\ntest = "test_gone.py::test"\ncheck = "state"\ncase = "c"\nreason = "r"\n'
    project.write("gradconform-known.toml", f"[[known]]\n{entry}")
    project.run("pytest", status=0)
    assert "matches nothing" in project.run("pytest --gradconform-strict", status=1).stdout


def test_the_time_budget_of_a_run_reaches_its_checks(tmp_path):
    project = Project(tmp_path)
    test = "def test_sine():\n    conformance.assert_conforms(torch.sin, torch.randn(3, 4))\n"
    project.write("test_sine.py", f"import conformance, torch\n{test}")
    project.run("gradconform run test_sine.py -j 1 --time-budget 0.001", status=0)
    (result,) = project.stored().results
    assert result.tried == 1 and "time budget" in result.unreached[0]
