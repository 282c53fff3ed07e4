"""The same job on a Ray cluster, with a model in each worker."""

import logging
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..api import load
from ..errors import Error, missing_extra
from ..formats.locate import open_checkpoint
from ..formats.lora.merging import Adapter
from ..progress import notice
from .rows import Row
from .worker import Record, Worker

ROWS_PER_CALL = 32
CALLS_PER_WORKER = 2  # at a time. They share a batch, so it stays full while one of them runs out
CONNECT_SECONDS = 10
RESTARTS = 3  # of a worker that dies


class RemoteWorker:
    """Mistakes come back as values, which Ray neither wraps in a traceback nor tries again."""

    def __init__(self, loading: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._worker: Worker | Error
        try:
            self._worker = Worker(load(**loading), defaults)
        except Error as error:
            self._worker = Error(f"on a Ray worker: {error}")

    def identity(self) -> str | Error:
        return self._worker if isinstance(self._worker, Error) else self._worker.identity()

    def records(self, rows: list[Row]) -> list[Record] | Error:
        return self._worker if isinstance(self._worker, Error) else list(self._worker.records(rows))


class Cluster:
    """Stands in for a `Worker`."""

    def __init__(self, ray: Any, loading: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._ray = ray
        # Workers run in another folder.
        files = [key for key in ("source", "tokenizer", "draft", "lora") if loading[key]]
        paths = {key: os.path.abspath(loading[key]) for key in files if os.path.exists(loading[key])}
        loading = loading | paths
        for key in paths.keys() - {"tokenizer"}:  # so that this process too knows which files the job reads
            with suppress(Error):  # the workers report it
                if key == "lora":
                    Adapter(Path(paths[key]))
                else:
                    open_checkpoint(paths[key], loading["tokenizer"])
        count, cpus, gpus = share_out(ray, loading)
        notice(f"starting {count} Ray worker{'s' * (count > 1)}")
        limits = {"max_concurrency": CALLS_PER_WORKER, "max_restarts": RESTARTS, "max_task_retries": RESTARTS}
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, **limits)(RemoteWorker)
        self._workers = [remote.remote(loading, defaults) for _ in range(count)]

    def identity(self) -> str:
        identities = set(map(self._get, [worker.identity.remote() for worker in self._workers]))
        if len(identities) > 1:
            raise Error("the model differs between the Ray cluster's nodes; give each the same file")
        return identities.pop()

    def records(self, rows: Iterable[Row]) -> Iterator[Record]:
        """Each call goes to a worker that has room for it, so a slow node does less of the job."""
        rows, free = iter(rows), deque(self._workers * CALLS_PER_WORKER)
        max_ahead, busy, in_order = 4 * len(free), dict[Any, Any](), deque[Any]()
        while True:
            while free and len(in_order) < max_ahead and (some := list(islice(rows, ROWS_PER_CALL))):
                call = free[0].records.remote(some)
                busy[call] = free.popleft()
                in_order.append(call)
            if not in_order:
                return
            (finished,), _ = self._ray.wait(list(busy))
            free.append(busy.pop(finished))
            while in_order and in_order[0] not in busy:
                yield from self._get(in_order.popleft())

    def _get(self, call: Any) -> Any:
        if isinstance(result := self._ray.get(call), Error):
            raise result
        return result


def share_out(ray: Any, loading: dict[str, Any]) -> tuple[int, int, int]:
    """How many workers, and the CPUs and GPUs of each. By default there is one for each node, or GPU."""
    gpus, free = int(loading["device"] == "cuda" and loading["gpu_layers"] != 0), ray.available_resources()
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in alive]
    if gpus and free.get("GPU", 0) < 1:
        raise Error("no node of the Ray cluster has a free GPU; leave out --device cuda")
    shares = [cores // cards for cores, cards in nodes if cards] if gpus else [cores for cores, _ in nodes]
    cpus = max(loading["threads"] or min(filter(None, shares), default=1), 1)
    count = sum(min(cores // cpus, cards) if gpus else cores // cpus for cores, cards in nodes)
    count = min(count, int(free.get("CPU", 0)) // cpus, int(free["GPU"]) if gpus else count)
    if not count:
        raise Error(f"no node of the Ray cluster has {cpus} free CPUs; try fewer --threads")
    return count, cpus, gpus


@contextmanager
def connect(address: str, loading: dict[str, Any], defaults: dict[str, Any]) -> Iterator[Cluster]:
    if address in ("", "local"):  # Ray would start a cluster, open to the network
        raise Error("--ray takes the address of a running cluster, such as HOST:6379 or auto")
    try:
        import ray
    except ImportError:
        raise missing_extra("--ray", "ray", "Ray") from None
    try:
        target = urlsplit(address if "//" in address else f"//{address}")
        if target.port:  # Ray itself would keep trying for many minutes
            socket.create_connection((target.hostname, target.port), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"cannot reach a Ray cluster at {address}: {str(error).partition(chr(10))[0]}") from None
    try:
        yield Cluster(ray, loading, defaults)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise Error(f"the Ray cluster failed ({cause}); run the command again to resume") from None
    finally:
        ray.shutdown()
