"""`llamapy batch`: complete every line of a JSON Lines file."""

import json
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from xxhash import xxh3_128

from ..errors import Error
from ..jobs.cluster import Cluster, connect
from ..jobs.output import open_output
from ..jobs.rows import open_input, read_rows
from ..jobs.worker import Worker
from ..progress import notice
from ..system.files import nearest_folder
from ..system.inputs import Inputs
from .common import load_model, loading_options, progress_bars
from .generation import chat_options


def main(options: Namespace) -> None:
    defaults, path = chat_options(options), Path(options.output)
    if options.max_tokens is not None:
        defaults["max_tokens"] = options.max_tokens
    if options.output == "-" or (path.exists() and not path.is_file()):
        raise Error(f"{path}: the output must be a file, so that the job can be resumed")

    with ExitStack() as stack:
        with Inputs() as source:
            file = stack.enter_context(open_input(options.file, nearest_folder(path)))
        source.check_unchanged()
        checksum, total = xxh3_128(), 0
        for row in read_rows(file):
            checksum.update(json.dumps(row).encode())
            total += 1
        worker: Worker | Cluster
        if options.ray is None:
            worker = Worker(stack.enter_context(load_model(options)), defaults)
        else:
            worker = stack.enter_context(connect(options.ray, loading_options(options), defaults))

        job = {"input": checksum.hexdigest(), "model": worker.identity(), "setting": json.dumps(defaults)}
        rows = read_rows(file)
        output = stack.enter_context(open_output(path, job, rows, options.force))
        if output.count:
            notice(f"resuming: {output.count:,} of {total:,} rows are done")
        progress, start, tokens = stack.enter_context(progress_bars()), time.perf_counter(), 0
        progress("generating", output.count, total)
        for record in worker.records(rows):
            output.append(record)
            tokens += record.get("completion_tokens", 0)
            progress("generating", output.count, total)
        seconds = time.perf_counter() - start

    if tokens:
        notice(f"achieved tok/s: {tokens / seconds:.1f}")
    source.check_unchanged(f"{path} answers the {total:,} rows that it had at the start")
    if output.failures:
        raise Error(f"{output.failures:,} of {total:,} rows failed, the first at {output.first_error}")
