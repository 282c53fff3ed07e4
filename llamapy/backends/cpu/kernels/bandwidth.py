"""Reading memory and nothing else: the limit that decoding is measured against."""

from ....quant.formats import BLOCK
from ..abi import Job, Rows
from .language import as_bytes, row
from .simd import fetch_ahead, load, store, zeros


def read_rows(job: Job, x: Rows) -> None:
    total = zeros(1, BLOCK)
    for i in range(0, (job.last - job.first) * x.stride, BLOCK):
        values = row(x, job.first) + i
        fetch_ahead(as_bytes(values), 4 * BLOCK, True)
        total = total + load(values, BLOCK)
    store(job.scratch, total)  # or the compiler would drop the loads
