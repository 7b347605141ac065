"""The table that test_scoreboard.py prints, from the rows that its tests recorded."""

from statistics import median

from tabulate import tabulate

PROPERTY = "scoreboard"
OURS, ALONE = "gradconform", "no reference"
_TOTALS = {
    "faulty": "FAULTS CAUGHT",
    "repaired": "FALSE ALARMS, repaired twins",
    "right": "FALSE ALARMS, right kernels",
}


def render(rows: list[dict]) -> str:
    checkers = sorted(
        {name for row in rows for name in row["rejects"]},
        key=lambda name: (name != OURS, name != ALONE, name),
    )

    def line(label: str, **wanted: str) -> list[str]:
        chosen = [row["rejects"] for row in rows if wanted.items() <= row.items()]
        votes = [[each[name] for each in chosen if name in each] for name in checkers]
        return [label, *(f"{sum(each)}/{len(each)}" if each else "" for each in votes)]

    faults = sorted({row["name"] for row in rows if row["role"] == "faulty"})
    lines = [line(name, name=name, role="faulty") for name in faults]
    lines += [line(label, role=role) for role, label in _TOTALS.items()]
    text = tabulate(lines, ["rejected / runs", *checkers])
    text += "\nWe count a fault as caught only under the right check; a peer, if it raises at all."
    if times := [row["seconds"] for row in rows if "seconds" in row]:
        text += "\nA default check of a repaired twin, in CPU seconds on one core: "
        text += f"median {median(times):.2f}, longest {max(times):.2f}, of {len(times)}."
    return text
