"""The results as Markdown tables and a chart."""

import re
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from llamapy.system.files import write_atomically

from .rows import LIMIT
from .turns import Figures


class Result(NamedTuple):
    table: str
    work: str
    model: str
    figures: Figures

    def ratio(self, engines: tuple[str, ...]) -> float | None:
        """llamapy over the best of these: the median of the rounds' ratios, since neighbours share noise."""
        rivals = [self.figures[engine] for engine in engines if engine in self.figures]
        ours = self.figures["llamapy"]
        return min((median(map(truediv, ours, theirs, strict=True)) for theirs in rivals), default=None)


BEST = "llama.cpp", "OpenVINO", "ik_llama.cpp"
OURSELVES = ("undisturbed",), ("Python API",)  # ceilings, and not rivals
_PEERS = {
    "To best": BEST,
    "To llama.cpp": ("llama.cpp",),
    "To ik": ("ik_llama.cpp",),
    "Of bandwidth": (LIMIT,),
}
# For each table: the heading of each ratio, and the engines that it is taken against.
RATIOS: dict[str, dict[str, tuple[str, ...]]] = {
    "peers": _PEERS,
    "families": _PEERS,
    "types": _PEERS,
    "type-costs": {"Ratio": ("llama.cpp",)},
    "avx2": {"To best": BEST},
    "long": {"To best": BEST},
    "steps": {},
    "speculation": {"To off": ("speculation off",), "To best": BEST},
    "serving": {"To Python": ("Python API",), "To llama-server": ("llama-server",)},
    "waiting": {"Ratio": ("llama-server",)},
    "llama2.c": {"To -O3": ("llama2.c -O3",), "To -Ofast": ("llama2.c -Ofast",)},
    "costs": {"Ratio": ("llama.cpp",)},
    "contention": {"Ratio": ("undisturbed",)},
}


def table(results: list[Result], against: dict[str, tuple[str, ...]] | None = None) -> str:
    """`against` is for a table that is not among `RATIOS`."""
    engines = list(dict.fromkeys(engine for one in results for engine in one.figures if engine != LIMIT))
    ratios = {
        heading: rivals
        for heading, rivals in (RATIOS[results[0].table] if against is None else against).items()
        if any(one.ratio(rivals) for one in results)
    }
    lines = [["Work", "Model", *engines, *ratios], ["---"] * 2 + ["--:"] * (len(engines) + len(ratios))]
    for result in _by_work(results):
        cells = [_figure(result.figures.get(engine)) for engine in engines]
        lines.append(
            [result.work, result.model, *cells, *(_ratio(result, rivals) for rivals in ratios.values())]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _by_work(results: list[Result]) -> list[Result]:
    works = [result.work for result in results]
    return sorted(results, key=lambda result: works.index(result.work))


def _figure(values: list[float] | None) -> str:
    if not values:
        return ""
    middle = median(values)
    spread = median(abs(value - middle) for value in values) / middle
    return f"{middle:,.{int(middle < 100)}f} ±{spread:.0%}"


def _ratio(result: Result, rivals: tuple[str, ...]) -> str:
    ratio = result.ratio(rivals)
    if ratio is None:
        return ""
    if rivals == (LIMIT,):
        return f"{ratio:.0%}"
    lost = ratio > 1 if result.table in ("costs", "type-costs", "waiting") else ratio < 1
    return f"**{ratio:.2f}, behind**" if lost and rivals not in OURSELVES else f"{ratio:.2f}"


def write_page(page: Path, machine: str, results: list[Result]) -> None:
    """Replace these results' tables, which stand between `<!-- NAME -->` and `<!-- end -->`."""
    text, files = page.read_text(encoding="utf-8"), {}
    for name in {result.table for result in results}:
        rows = [result for result in results if result.table == name]
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        heading = f"{machine}\n\n" if RATIOS[name] is _PEERS else ""
        text = before + start + heading + table(rows) + rest[rest.index("<!-- end -->") :]
        if name == "peers":
            files[page.with_suffix(".svg")] = [chart(rows).encode()]
    write_atomically(files | {page: [text.encode()]})


def chart(results: list[Result]) -> str:
    from io import StringIO

    import matplotlib
    from matplotlib.figure import Figure

    results = _by_work(results)
    ratios = [result.ratio(BEST) or 0 for result in results]
    figure = Figure(figsize=(8, 0.9 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.work}: {result.model}" for result in results]
    bars = axes.barh(labels, ratios, color=["#2a7ab0" if ratio >= 1 else "#c0392b" for ratio in ratios])
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="llamapy's rate over that of the fastest other engine", ylim=(len(results) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), StringIO() as out:
        figure.savefig(out, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        return re.sub(r" +\n", "\n", out.getvalue())
