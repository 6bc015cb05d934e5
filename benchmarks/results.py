"""Records as tables and as a chart."""

import statistics
from collections import defaultdict
from importlib import metadata

import torch

OURS = ("fuserope", "fuserope_eager", "fuserope.ops")
BARS = {"inductor": "#8c96a3", "inductor tuned": "#c5ccd6", "fuserope": "#0b7a5b"}


def machine():
    versions = {d.name: d.version for d in metadata.distributions()}
    packages = "torch", "triton", "transformers", "diffusers", "liger_kernel", "fla-core"
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {"card": card, **{name: versions[name] for name in packages if name in versions}}


def by_case(records):
    cases = defaultdict(dict)
    for record in records:
        cases[record["case"]][record["contender"]] = record
    return cases


def _cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return str(value)


def table(records):
    """`speedup` is over Inductor, or over eager in a case without Inductor."""
    rows = []
    for case in by_case(records).values():
        base = case.get("inductor", case.get("eager", {})).get("us")
        rows += [r | ({"speedup": base / r["us"]} if base else {}) for r in case.values()]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, *([_cell(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def sweep_summary(records):
    cases, behind = by_case(records), {}
    for name, case in cases.items():
        best = min(record["us"] for rival, record in case.items() if rival not in OURS)
        behind[name] = case["fuserope"]["us"] / best
    mean = statistics.geometric_mean(
        case["inductor"]["us"] / case["fuserope"]["us"] for case in cases.values()
    )
    worst = max(behind, key=behind.get)
    return (
        f"sweep: {mean:.2f}x Inductor (geometric mean of {len(cases)}); "
        f"at worst {behind[worst]:.2f}x the best rival's time, for {worst}"
    )


def chart(records, machine, path):
    from matplotlib.figure import Figure

    cases, figure = by_case(records), Figure(figsize=(11, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(BARS.items(), -1):
        places = [number + 0.29 * offset for number in range(len(cases))]
        heights = [case[name]["times_floor"] for case in cases.values()]
        bars = axes.bar(places, heights, 0.28, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=6.5)
    axes.axhline(1, color="black", linewidth=0.7, linestyle=":", label="a memory copy")
    axes.set_xticks(range(len(cases)), [name.replace(" ", "\n", 1) for name in cases])
    axes.set(ylabel="time ÷ time of a copy", xlim=(-0.6, len(cases) - 0.4))
    axes.set_title(f"{machine['card']}, torch {machine['torch']}. Lower is better.", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
