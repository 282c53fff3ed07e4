"""`llamapy pull`: download a model without running it."""

from argparse import Namespace

from ..backends.cpu.machine import usable_memory
from ..errors import Error
from ..formats.hub.ids import HubId
from ..formats.hub.needs import Needs
from ..formats.locate import local_path, open_checkpoint
from ..progress import megabytes
from .common import print_report, progress_bars


def main(options: Namespace) -> None:
    if not HubId.of(options.model):
        raise Error(f"{options.model} is a path here, or no hub id; write owner/name")
    needs = Needs(memory=usable_memory(), quantize=options.quantize)
    with progress_bars() as progress:
        source = open_checkpoint(path := local_path(options.model, progress, needs), None, progress, needs)
    size = sum(file.stat().st_size for file in source.files)
    facts = {"name": options.model, "bytes": size, "path": str(path)}
    print_report(options, facts, {options.model: megabytes(size), "in": str(path)})
