"""Tasks to time speculation on. The code is Python's; a model wrote the rest."""

import bisect
import colorsys
import fnmatch
import inspect
import textwrap
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from .engines import llamapy_model

NEW_TOKENS = 128

LETTER = (
    "Thank you for you're order of 12 March. Unfortunatly the oak table that you choose is out of stock, "
    "and our supplier dont expect more before the end of April. We can offer you the same table in walnut"
    " at no extra cost, or refund you in full. The four chairs was sent yesterday and should of reached "
    "you by Friday. Please let us no which you prefer, and accept our apologys for the delay."
)
NOTICE = (
    "The library will close for repairs on Monday and will open again on the first of June. During that "
    "time, books can be returned at the town hall, and no fines will be charged. The reading room will "
    "move to the school on Mill Lane, where it will be open from nine until five. Members who have "
    "reserved a book will get a message when it arrives."
)
MINUTES = (
    "The committee met on Tuesday. The roof of the boathouse leaks in two places. The treasurer must get "
    "three quotes for the repair before the next meeting. Membership rose from 140 to 162 over the "
    "winter. The secretary must send the new safety rules to all members by 1 May. The spring regatta was"
    " a success despite the rain. The captain must order two sets of oars for the junior crew. The bar "
    "made a small profit. The coach must book the lake for the first weekend of July."
)
STOCK = (
    "We hold 40 boxes of steel wood screws in aisle 3 at 4.50 each, 12 tins of white gloss paint in aisle"
    " 7 at 18.00 each, 25 rolls of masking tape in aisle 7 at 2.20 each, 8 cordless hammer drills in "
    "aisle 1 at 89.99 each, and 60 bags of quick-setting cement in the yard at 6.75 each."
)
LOG = """\
2026-03-02 09:14:07 INFO  api      request served in 41 ms
2026-03-02 09:14:09 ERROR billing  card declined for invoice 88213
2026-03-02 09:14:12 INFO  api      request served in 38 ms
2026-03-02 09:15:40 ERROR storage  cannot write /var/data/uploads: no space left on device
2026-03-02 09:15:41 WARN  storage  disk is 99% full
2026-03-02 09:16:02 ERROR mailer   connection refused after 3 attempts
2026-03-02 09:16:30 INFO  api      request served in 52 ms"""
SETTINGS = """\
server:
  host: localhost
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  name: orders
  pool_size: 10
  read_only: false
logging:
  level: debug
  file: orders.log"""

TASKS = {
    "editing": [
        f"Fix the spelling and grammar. Reply with the corrected text only.\n\n{LETTER}",
        f"Rewrite this notice in the past tense.\n\n{NOTICE}",
        f"Change the port to 9000 and the log level to info. Give the whole file.\n\n{SETTINGS}",
        f"Rename `a` to `items` in this function.\n\n{inspect.getsource(bisect).split('def ')[2]}",
        f"Add type annotations to this function.\n\n{inspect.getsource(colorsys.rgb_to_hsv)}",
        f"Remove the comments from this function.\n\n{inspect.getsource(fnmatch.filter)}",
        f"Quote every sentence that gives someone a task.\n\n{MINUTES}",
        f"Extract the products as JSON, with name, quantity, place and price.\n\n{STOCK}",
        f"Copy out the ERROR lines of this log.\n\n{LOG}",
        f"Give this function without its docstring.\n\n{inspect.getsource(textwrap.indent)}",
    ],
    "chat": [
        "Why is the sky blue?",
        "Give me some advice for a first job interview.",
        "Write a short story about a lighthouse keeper.",
        "What is the difference between a virus and a bacterium?",
        "Plan a weekend in Lisbon for me.",
        "How do I keep my bicycle in good condition?",
    ],
}


def chat_rate(
    path: Path, threads: int, draft: Path | None, tasks: str, speculate: bool, temperature: float
) -> Iterator[float]:
    """A task for each round, timed from its first token on."""
    model = llamapy_model(path, threads, draft)
    for seed, task in enumerate(cycle(TASKS[tasks])):
        model.speculate = speculate
        stream = model.stream_chat([{"role": "user", "content": task}], NEW_TOKENS, temperature, seed=seed)
        next(stream)
        start, before = time.perf_counter(), len(stream.tokens)
        yield (len(stream.result().tokens) - before) / (time.perf_counter() - start)
