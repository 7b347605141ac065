from dataclasses import replace
from itertools import permutations

import pytest

from conformance.cli import main
from conformance.reports.merge import merge_runs
from conformance.results import Run
from conformance.storage import load_run, save_run
from tests.reports.samples import ENVIRONMENT, mixed_run, result, run_of, timings


def merge(*runs):
    return merge_runs({f"{number}.json": run for number, run in enumerate(runs)})


def cells(run):
    return sorted((r.op, r.device, r.dtype, r.verdict, r.machine) for r in run.results)


def shards(count):
    results = mixed_run().results
    return [
        run_of(*results[at::count], shard=f"{at + 1}/{count}", hardware=f"runner {at % 2}")
        for at in range(count)
    ]


def test_shards_add_up_to_the_whole_run_in_any_order():
    for order in permutations(shards(3)):
        merged = merge(*order)
        assert sorted(map(repr, merged.results)) == sorted(map(repr, mixed_run().results))
        assert merged.complete
        assert len(merged.parts) == 3
        assert merged.environment["seed"] == "7"
        assert "shard" not in merged.environment


def test_nothing_is_doubled_when_files_overlap():
    first, second = shards(2)
    both = merge(first, second)
    for overlapping in [(first, second, first), (both, second), (both, both)]:
        assert cells(merge(*overlapping)) == cells(mixed_run())


def test_a_missing_shard_makes_the_run_incomplete_until_it_arrives():
    first, second, third = shards(3)
    assert not merge(first).complete
    partial = merge(first, third)
    assert not partial.complete
    assert partial.warnings == [f"No results from shard 2/3 of {ENVIRONMENT['command']}."]
    whole = merge(partial, second)
    assert whole.complete
    assert not whole.warnings


def test_one_devices_shard_does_not_stand_in_for_anothers():
    def shard(device, index):
        command = f"gradconform run --device {device} --shard {index}/2"
        return run_of(result(f"op{index}", device=device), shard=f"{index}/2", command=command)

    assert merge(shard("cpu", 1), shard("cpu", 2)).complete
    assert not merge(shard("cpu", 1), shard("cpu", 2), shard("cuda", 1)).complete


def test_pytest_shards_may_differ_in_their_command_lines():
    runs = [run_of(result(f"op{n}"), shard=f"{n}/2", command=f"pytest -o {n}") for n in (1, 2)]
    assert merge(*runs).complete
    runs[1].environment["devices"] = "cuda"
    assert not merge(*runs).complete


def test_strictness_makes_an_unsupported_result_fail_the_command(tmp_path):
    save_run(run_of(result(), result("mm", "unsupported")), tmp_path / "results.json")
    words = ["report", str(tmp_path), "--out", str(tmp_path)]
    assert (main(words), main([*words, "--strict"])) == (0, 1)


def test_an_interrupted_part_stays_visible_through_later_merges():
    stopped = replace(run_of(result("a"), complete=False), warnings=["stale entry"])
    merged = merge(merge(stopped, run_of(result("b"))), run_of(result("c")))
    assert not merged.complete
    assert merged.warnings == ["The run in 0.json did not finish.", "stale entry"]


def test_a_device_that_ran_replaces_its_skipped_cells():
    cpu = run_of(result(), result(verdict="skipped", device="cuda"))
    gpu = run_of(result(verdict="fail", device="cuda"), hardware="Example GPU")
    for order in permutations([cpu, gpu]):
        assert cells(merge(*order)) == [
            ("add", "cpu", "float32", "pass", ""),
            ("add", "cuda", "float32", "fail", ""),
        ]


@pytest.mark.parametrize(
    ("difference", "labels"),
    [
        ({"hardware": "Other CPU", "torch": "2.11"}, ("Example CPU", "Other CPU")),
        ({"torch": "2.11"}, ("torch 2.13.0", "torch 2.11")),
        ({"started": "later"}, ("0.json", "1.json")),
    ],
)
def test_machines_that_checked_the_same_cell_are_both_kept(difference, labels):
    ours, theirs = run_of(result(), result("mm")), run_of(result(verdict="fail"), **difference)
    assert cells(merge(ours, theirs)) == [
        ("add", "cpu", "float32", "fail", labels[1]),
        ("add", "cpu", "float32", "pass", labels[0]),
        ("mm", "cpu", "float32", "pass", labels[0]),
    ]
    assert ours.results[0].machine == ""


def test_a_third_machine_joins_a_merge():
    one, two, three = (run_of(result(), hardware=name) for name in "ABC")
    assert [each.machine for each in merge(merge(one, two), three, one).results] == ["A", "B", "C"]


def test_two_calls_in_one_test_are_two_results():
    twice = run_of(result(source="test_a"), result(source="test_a"))
    assert len(merge(twice, twice).results) == 2


def test_a_benchmark_adds_its_timings_to_the_verdict():
    checked = run_of(result(timings=[replace(each, peak_bytes=None) for each in timings(9)]))
    timed = [result(verdict="skipped", timings=timings(), notes=["Timed by"])]
    for order in permutations([checked, Run({"hardware": "Example CPU"}, timed)]):
        (merged,) = merge(*order).results
        assert (merged.verdict, merged.timings, merged.notes) == ("pass", timings(), ["Timed by"])
    assert len(merge(checked, Run({"hardware": "Other CPU"}, timed)).results) == 2


@pytest.mark.parametrize(
    ("second", "status", "said"),
    [
        (run_of(result("mm"), shard="2/2"), 0, "Conforms"),
        (run_of(result("mm", "fail"), shard="2/2"), 1, "1 of 2 results failed"),
        (run_of(result("mm")), 1, "No results from shard 2/2"),
    ],
)
def test_the_command_exits_by_the_merged_verdict(tmp_path, capsys, second, status, said):
    save_run(run_of(result(), shard="1/2"), tmp_path / "a/results.json")
    save_run(second, tmp_path / "b.json")
    paths = [str(tmp_path / name) for name in ("a", "b.json", "out")]
    assert main(["report", *paths[:2], "--out", paths[2]]) == status
    assert said in capsys.readouterr().out
    assert len(load_run(tmp_path / "out/results.json").results) == 2
    assert said in (tmp_path / "out/report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ([], "it has no results"),
        ([result(device="xpu")], "it has no results"),
        ([result("mm", "skipped", "cuda", timings=timings())], "its results are skipped"),
        ([result("mm", "unsupported", "cuda")], "its results are unsupported"),
        ([result("mm", "known", "cuda", judged=0)], "its results are known"),
        ([result(device="cuda")], ""),
        ([result(device="cuda:1")], ""),
    ],
)
def test_a_required_device_must_have_judged_something(tmp_path, capsys, others, cause):
    save_run(run_of(result(), *others), tmp_path / "results.json")
    words = ["report", str(tmp_path), "--out", str(tmp_path / "out"), "--require-device", "cpu"]
    assert main([*words, "--require-device", "cuda"]) == bool(cause)
    for text in capsys.readouterr().out, (tmp_path / "out/report.md").read_text("utf-8"):
        assert (f"Nothing was judged on the required device cuda: {cause}" in text) == bool(cause)
        assert ("Conforms" in text) != bool(cause)


def test_a_required_device_stays_required_until_a_later_merge_brings_it():
    lacking = merge_runs({"cpu.json": run_of(result())}, ["cuda"])
    still = merge(lacking, run_of(result("mm")))
    assert (still.complete, still.warnings) == (False, lacking.warnings)
    whole = merge(still, run_of(result(device="cuda")))
    assert (whole.complete, whole.warnings) == (True, [])
    stopped = merge_runs({"cpu.json": run_of(result(), complete=False)}, ["cuda"])
    assert not merge(stopped, run_of(result(device="cuda"))).complete


@pytest.mark.parametrize("device", ["", "cpu,cuda", "CUDA", "cuda:", "cdua"])
def test_a_malformed_required_device_is_bad_usage(capsys, device):
    assert main(["report", "results.json", "--require-device", device]) == 2
    error = capsys.readouterr().err
    assert "device" in error and repr(device) in error


def test_a_bad_file_stops_the_command_before_it_writes(tmp_path, capsys):
    good, bad = tmp_path / "results.json", tmp_path / "bad.json"
    save_run(mixed_run(), good)
    before = good.read_bytes()
    bad.write_bytes(before[:100])
    assert main(["report", str(good), str(bad), "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.json: truncated" in line
    assert main(["report", str(good), "--out", str(good)]) == 2
    assert good.read_bytes() == before
