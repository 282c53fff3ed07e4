"""Spending a mix's bytes on the matrices where they save the most error."""

from ..formats.checkpoint import Tensors
from ..quant.formats import Q4_K, Q5_K, Q6_K, Q8_0, Format
from ..quant.recipes import fitting
from ..quant.scales import SEARCHES


def allocate(
    planned: Tensors, narrowest: Format, together: list[list[str]], sensitivity: dict[str, float]
) -> dict[str, Format]:
    """Formats for the matrices in `together`, in no more bytes than planned. Those of one list share one.

    All start at the narrowest. Then, as long as one fits, comes the step up that saves most for each byte.
    """

    def size(names: list[str], format: Format) -> int:
        return sum(planned[name].rows * format.row_bytes(planned[name].columns) for name in names)

    def steps(index: int) -> list[tuple[float, int, int, Format]]:
        """The error that each saves for a byte, and its bytes."""
        names, now, found = together[index], formats[index], []
        for wider in (fitting(format, planned[names[0]].columns) for format in (Q4_K, Q5_K, Q6_K, Q8_0)):
            if (extra := size(names, wider) - size(names, now)) > 0:
                saved = (SEARCHES[now].error - SEARCHES[wider].error) * sum(
                    map(sensitivity.__getitem__, names)
                )
                found.append((saved / extra, extra, index, wider))
        return found

    formats = [fitting(narrowest, planned[names[0]].columns) for names in together]
    spare = sum(
        size(x, planned[x[0]].format) - size(x, format) for x, format in zip(together, formats, strict=True)
    )
    options = [steps(index) for index in range(len(together))]
    while affordable := [step for own in options for step in own if step[1] <= spare]:
        _, extra, index, wider = max(affordable, key=lambda step: step[0])
        formats[index] = wider
        spare, options[index] = spare - extra, steps(index)
    return {name: format for names, format in zip(together, formats, strict=True) for name in names}
