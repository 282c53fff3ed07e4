"""`llamapy list`: the models in the hub's cache that can run."""

import json
from argparse import Namespace

from ..formats.hub.cache import runnable_models
from ..progress import megabytes, notice, printable


def main(options: Namespace) -> None:
    models = list(runnable_models())
    if options.json:
        return print(json.dumps([model._asdict() | {"path": str(model.path)} for model in models], indent=2))
    if not models:
        notice("there is none yet; get one with: llamapy pull OWNER/NAME")
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        print(printable(f"{model.name:{width}}  {megabytes(model.bytes):>12}  {model.format}"))
