"""Records as tables and as a chart."""

import re
import statistics
from collections import defaultdict
from importlib import metadata

import torch

from benchmarks.timing import WITH_INDUCTOR

OURS = ("fuserope", WITH_INDUCTOR, "fuserope.ops")
BARS = {"inductor": "#b4bcc7", "fuserope": "#0b7a5b"}


def machine():
    installed = reversed([*metadata.distributions()])  # so that the first on the path counts
    versions = {d.name: d.version for d in installed}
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
    columns = list(dict.fromkeys(key for row in rows for key in row if key != "slowest"))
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


def cpu_summary(records):
    cases = by_case(records)

    def speedups(rival):
        return {name: case[rival]["us"] / case["fuserope"]["us"] for name, case in cases.items()}

    exact = sum(not case["fuserope"]["differ"] for case in cases.values())
    ropes = [ratio for name, ratio in speedups("inductor").items() if "delta" not in name]
    text = f"cpu: {exact} of {len(cases)} regions have eager's bits"
    text += f"; at worst {min(speedups('eager').values()):.2f}x eager"
    if ropes:
        mean = statistics.geometric_mean(ropes)
        text += f"; RoPE {mean:.2f}x Inductor (geometric mean of {len(ropes)})"
    return text


def chart(records, machine, path):
    from matplotlib.figure import Figure

    cases = {name: case for name, case in by_case(records).items() if {"eager", *BARS} <= {*case}}
    figure = Figure(figsize=(9, 1.1 + 0.26 * len(cases)), dpi=130, layout="constrained")
    times, bits = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for offset, (name, colour) in zip((-0.2, 0.2), BARS.items()):
        places = [number + offset for number in range(len(cases))]
        shares = [case[name]["us"] / case["inductor"]["us"] for case in cases.values()]
        changed = [100 * case[name]["differ"] for case in cases.values()]
        bars = times.barh(places, shares, 0.38, color=colour, label=name)
        if name in OURS:
            times.bar_label(bars, fmt="%.2f", fontsize=8, padding=2, color=colour)
        labels = [f"{share:.2g}%" if share < 10 else f"{share:.0f}%" for share in changed]
        bars = bits.barh(places, changed, 0.38, color=colour)
        bits.bar_label(bars, [x if x != "0%" else "none" for x in labels], fontsize=8, padding=2)
    names = [re.sub(r"(.*):static:(\d+)", r"generate, \1, batch \2", name) for name in cases]
    times.set_yticks(range(len(cases)), [name.replace(":", " ") for name in names])
    times.set(xlabel="Time, with Inductor's as 1", ylim=(len(cases) - 0.4, -0.6))
    bits.set(xlabel="Outputs whose bits are not eager's", xlim=(0, 110), xticks=[])
    times.spines[["top", "right"]].set_visible(False)
    bits.spines[["top", "right", "bottom"]].set_visible(False)
    times.set_title(f"{machine['card']}, torch {machine['torch']}", loc="left", fontsize=9)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path)
