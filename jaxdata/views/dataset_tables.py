"""What `inspect` and `example` found, as tables."""

import numpy as np

from jaxdata.fields import KINDS, Field
from jaxdata.views.tables import Table, View, number, size

_CLASSES_SHOWN = 30


def distributions(view: View) -> dict[str, View]:
    """The distributions that `inspect` found, each under a title that names its unit."""
    found = {"duration (seconds)": view["duration_seconds"]}
    for name, field in view["fields"].items():
        if "length" in field:
            found[f"{name} ({KINDS[field['kind']].unit})"] = field["length"]
            found[f"{name} (samples)"] = field.get("samples")
        elif name != "duration" or field.get("value") != view["duration_seconds"]:
            found[name] = field.get("value")
    return {title: each for title, each in found.items() if each}


def of_dataset(view: View) -> dict[str, Table]:
    """The tables that describe a dataset, by a short key. Empty ones are left out."""
    facts = {
        "examples": number(view["total_samples"]) + (f" in split {view['split']}" if view["split"] else ""),
        "statistics": view["examples_read"] < view["total_samples"] and f"from {view['examples_read']:,} examples",
        "hours": view["hours"] and number(view["hours"]),
        "references": view["reference_only"] and f"{view['reference_only']:,} records that are no examples",
        "records": f"{size(view['bytes'])}, {view['store']}, {view['parts']:,} shard{'s' * (view['parts'] != 1)}",
        "fingerprint": view["fingerprint"],
    }
    fields = view["fields"]
    tables = {
        "facts": Table(view["path"], (), [(key, value) for key, value in facts.items() if value]),
        "fields": Table(
            "Fields",
            ("name", "kind", ">nulls", "holds"),
            [(name, each["kind"], number(each["nulls"]), _holds(each)) for name, each in fields.items()],
        ),
        "splits": Table(
            "Splits",
            ("name", ">examples", ">groups", ">hours"),
            [
                (name, *(number(each[key]) for key in ("examples", "groups", "hours")))
                for name, each in view["splits"].items()
            ],
        ),
        "lengths": _lengths(distributions(view)),
    }
    for name, field in fields.items():
        for key, make in (("classes", _classes), ("usage", _usage), ("statistics", _latents)):
            if field.get(key):
                tables[f"{key}:{name}"] = make(name, field)
    tables["accounting"] = Table("The source format's own figures", (), _flat(view["accounting"]))
    tables["rejections"] = _rejections(view)
    return {key: table for key, table in tables.items() if table.rows}


def _holds(field: View) -> str:
    keys = {key: value for key, value in field.items() if key in Field.model_fields}
    return ", ".join(Field(**keys | ({"classes": tuple(keys["classes"])} if "classes" in keys else {})).notes())


def _lengths(found: dict[str, View]) -> Table:
    rows = []
    for title, each in found.items():
        values = each["mean"], each["std"], each["min"], *each["quartiles"].values(), each["max"], each["sum"]
        rows.append((title + "*" * (not each["exact"]), *map(number, values)))
    header = ("", *(f">{key}" for key in ("mean", "std", "min", "q25", "median", "q75", "max", "sum")))
    exact = all(each["exact"] for each in found.values())
    return Table("Lengths and values", header, rows, "" if exact else "* The quartiles are of a sample.")


def _classes(name: str, field: View) -> Table:
    counts = field["classes"]
    total, shown = max(sum(counts.values()), 1), list(counts)
    if len(counts) > _CLASSES_SHOWN:
        shown = sorted(counts, key=counts.get, reverse=True)[:_CLASSES_SHOWN]
    rows = [(label, number(counts[label]), f"{counts[label] / total:.1%}") for label in shown]
    note = f"The {len(shown)} commonest of {len(counts):,}." if len(shown) < len(counts) else ""
    return Table(f"Classes of {name}", ("class", ">examples", ">share"), rows, note)


def _usage(name: str, field: View) -> Table:
    usage, rows = field["usage"], []
    for k, each in enumerate(usage["codebooks"]):
        share = f"{each['used'] / field['size']:.1%}" if field.get("size") else "-"
        top = str(each["top_code"]), f"{each['top_share']:.2%}"
        rows.append((str(k), number(each["used"]), share, number(each["perplexity"]), *top))
    header = (">codebook", ">codes used", ">of all", ">perplexity", ">commonest", ">its share")
    sample = f"{'all' if usage['exact'] else 'a sample of'} {usage['examples']:,} examples"
    return Table(f"Codebook usage of {name}", header, rows, f"From the {usage['frames']:,} frames of {sample}.")


def _latents(name: str, field: View) -> Table:
    found = field["statistics"]
    rows = [(key, *map(number, np.quantile(found[key], [0, 0.5, 1]).tolist())) for key in ("mean", "std")]
    note = f"Of {field['width']} channels, over the {found['frames']:,} frames of the train split."
    return Table(f"Latent statistics of {name}", ("per channel", ">least", ">median", ">greatest"), rows, note)


def _rejections(view: View) -> Table:
    rows = []
    for reason, found in view["rejections"].items():
        for place, each in enumerate(found["examples"] or [None]):
            first = (reason, number(found["count"])) if place == 0 else ("", "")
            where = each and f"{str(each['file']).rpartition('/')[2]}, {each['place']}"
            rows.append((*first, *((each["id"] or "-", where, each["detail"]) if each else ("", "", ""))))
    header = ("reason", ">rows", "for example", "where", "detail")
    return Table(f"Rejected rows: {view['rejected']:,}", header, rows, "All are in rejects.jsonl.")


def _flat(tree: View, path: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in tree.items():
        if isinstance(value, dict):
            rows += _flat(value, f"{path}{key}.")
        else:
            rows.append((f"{path}{key}", number(value) if isinstance(value, int | float) else str(value)))
    return rows


def of_example(view: View) -> list[Table]:
    facts = [(key, view[key]) for key in ("split", "group", "source") if view[key] is not None]
    rows = []
    for name, value in view["fields"].items():
        array = np.array(value)
        with np.printoptions(threshold=48, edgeitems=4, precision=3, linewidth=100, suppress=True):
            lines = str(array).splitlines() if array.ndim else ["null" if value is None else str(value)]
        lines = [view["decoded"][name], *lines] if name in view["decoded"] else lines
        rows.append((name, str(list(array.shape)) if array.ndim else "", lines[0]))
        rows += [("", "", line) for line in lines[1:]]
    return [Table(view["id"], (), facts), Table("Fields", ("name", "shape", "value"), rows)]
