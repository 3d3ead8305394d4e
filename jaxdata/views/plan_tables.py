"""What `plan` found, as tables."""

import bisect
import math

from jaxdata.views.tables import Table, View, number, size

_BARS, _COLUMNS = " ▁▂▃▄▅▆▇█", 48
_SIGHTINGS_SHOWN = 100


def of_plan(view: View) -> list[Table]:
    def figure(key: str) -> str:
        return "about " * (key in view["estimated"]) + number(view[key])

    steps, positions = view["planned_steps"], view["positions"]
    run = {
        "mode": view["mode"],
        "steps": "endless" if view["endless"] else figure("steps"),
        "steps per epoch": view["steps_per_epoch"] and figure("steps_per_epoch"),
    }
    totals = {
        "examples": f"{view['examples']:,} ({number(view['examples'] / steps)} per step)",
        "positions": f"{positions:,} ({number(positions / steps)} per step)",
        "fill": f"{view['fill']:.2%}",
        "supervised": f"{figure('supervised_positions')} positions ({view['supervised_positions'] / positions:.1%})"
        + f", with {figure('labels')} labels" * (view["labels"] != view["supervised_positions"]),
    }
    span = f"In all {steps:,} steps" if steps == view["steps"] else f"In the first {steps:,} steps"
    return [
        Table("Run", (), [(key, value) for key, value in run.items() if value]),
        *_sources(view, Table(span, (), list(totals.items()))),
        *_mixture(view),
        *_imbalance(view),
        *_shapes(view),
    ]


def of_history(view: View) -> list[Table]:
    phases = [
        (*(number(each[key]) for key in ("first_step", "rows", "length", "skipped")), ", ".join(each["changed"]))
        for each in view["phases"]
    ]
    given = [
        (each["name"], each["source"], *(number(each[key]) for key in ("examples", "positions", "hours", "epochs")))
        for each in view["sources"]
    ]
    header = ("source", "path", ">examples", ">positions", ">hours", ">epochs")
    return [
        Table("Phases", (">first step", ">rows", ">length", ">steps skipped", "what changed"), phases),
        Table(
            f"Before step {view['step']:,}",
            header,
            given,
            "Add --step N to see what a step held, or --id ID to find an example.",
        ),
    ]


def of_sightings(view: View) -> list[Table]:
    found, before = view["sightings"], f"before step {view['step']:,}"
    rows = [
        ("about " * (not each["exact"]) + number(each["step"]), each["source"], number(each["epoch"]), each["role"])
        for each in found[:_SIGHTINGS_SHOWN]
    ]
    notes = [f"These are the first {len(rows)} of {len(found):,}; --json lists all."] * (len(rows) < len(found))
    notes += [f"Nothing can be told of steps {first:,} to {end - 1:,}." for first, end in view["untold"]]
    if not view["complete"]:
        notes.append("References, context and early epochs may be missing. --exact replays the whole run.")
    elif not all(each["exact"] for each in found):
        notes.append("--exact replays the whole run to find the exact steps.")
    if found:
        return [
            Table(f"The run has seen {view['id']} {before}", (">step", "source", ">epoch", "as"), rows, " ".join(notes))
        ]
    title = f"The run has not seen {view['id']} {before}" if view["known"] else f"No source has the id {view['id']}"
    return [Table(title, (), [], " ".join(notes))]


def drawn_steps(view: View) -> int:
    """How far the mixture is drawn. An endless run is drawn somewhat beyond the last thing that happens in it."""
    last = view["periods"][-1]
    events = [last["first_step"], view["planned_steps"], *(each["repeats_at"] or 0 for each in view["sources"])]
    return last["end_step"] or max(events) * 5 // 4 + 1


def _mixture(view: View) -> list[Table]:
    periods, steps = view["periods"], drawn_steps(view)
    if len(periods) == len(view["sources"]) == 1:
        return []
    firsts = [period["first_step"] for period in periods]
    columns = [periods[bisect.bisect_right(firsts, (at + 0.5) * steps / _COLUMNS) - 1] for at in range(_COLUMNS)]
    most = max(max(period["shares"]) for period in columns)
    rows = []
    for place, each in enumerate(view["sources"]):
        bars = "".join(_BARS[math.ceil(period["shares"][place] / most * (len(_BARS) - 1))] for period in columns)
        shares = [period["shares"][place] for period in periods if period["shares"][place]] or [0]
        span = " to ".join(dict.fromkeys(f"{share:.1%}" for share in (min(shares), max(shares))))
        rows.append((each["name"], bars, span, number(each["repeats_at"]), number(each["runs_out_at"])))
    axis = "step 0" + f"{steps:,}".rjust(_COLUMNS - len("step 0"))
    header = ("source", axis, "of positions", ">repeats at", ">runs out at")
    tables = [Table("Mixture over time", header, rows, "These steps are estimates. --image FILE draws a picture.")]
    stages = {period["stage"]: period for period in reversed(periods)}
    if len(stages) > 1:
        listed = [
            [number(each[key]) for key in ("stage", "first_step", "rows", "length")]
            for _, each in sorted(stages.items())
        ]
        tables.append(Table("Stages", (">stage", ">first step", ">rows", ">length"), listed))
    return tables


def _imbalance(view: View) -> list[Table]:
    rows = [(ranks, f"{ratio:.2f}") for ranks, ratio in view["imbalance"].items()]
    note = "A row costs the sum of its segments' squared lengths. `batch.balance: attention` evens this out."
    return [Table("Attention cost of the slowest rank", (">ranks", ">times the mean"), rows, note)] if rows else []


def _sources(view: View, totals: Table) -> list[Table]:
    held, given = [], []
    for each in view["sources"]:
        left_out = ", ".join(f"{reason} {count:,}" for reason, count in each["left_out"].items()) or "none"
        if each["too_long_share"]:
            left_out += f" (the long ones hold {each['too_long_share']:.1%} of the positions)"
        left_out = "about " * ("left_out" in view["estimated"] and bool(each["left_out"])) + left_out
        counts = number(each["in_split"]), number(each["per_epoch"])
        held.append((each["name"], each["source"], each["split"], *counts, left_out))
        shares = f"{each['example_share']:.1%}", f"{each['position_share']:.1%}"
        rest = (number(each[key]) for key in ("hours", "epochs", "steps_per_epoch", "without_reference"))
        given.append((each["name"], number(each["examples"]), *shares, *rest))
    header = ("source", "examples", "of examples", "of positions", "hours", "epochs", "steps per epoch", "no reference")
    note = "Below one epoch, steps per epoch are an estimate." * ("steps_per_epoch" in view["estimated"])
    return [
        Table("Sources", ("source", "path", "split", ">examples", ">used", "left out"), held),
        totals,
        Table("Shares of those steps", [header[0], *(f">{name}" for name in header[1:])], given, note),
    ]


def _shapes(view: View) -> list[Table]:
    shapes, hosts = view["shapes"], f"each of {view['hosts']:,} hosts" if view["hosts"] > 1 else "one host"
    rows = [
        (*(number(each[key]) for key in ("rows", "length", "steps")), size(each["bytes_per_host"])) for each in shapes
    ]
    note = f"For a step, {hosts} reads {size(view['payload_bytes_per_host'])} of fields, and the rest of their records."
    arrays = [(name, each["dtype"], str(each["shape"])) for name, each in shapes[-1]["arrays"].items()]
    return [
        Table("Shapes", (">rows", ">length", ">steps", ">batch per host"), rows, note),
        Table("Arrays of the last shape" if len(shapes) > 1 else "Arrays", (), arrays),
    ]
