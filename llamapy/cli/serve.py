"""`llamapy serve`: OpenAI's HTTP API."""

import asyncio
import os
from argparse import Namespace
from pathlib import Path

from ..errors import Error, whole_number
from ..progress import printable
from .common import load_model


def main(options: Namespace) -> None:
    try:
        from ..server.process import listen, serve
    except ModuleNotFoundError as error:
        raise Error(f'serving needs {error.name}; in the clone, run: pip install ".[serve]"') from None

    port, queue = whole_number("--port", options.port, 0, 65535), whole_number("--queue", options.queue, 1)
    grace = whole_number("--grace", options.grace, 0, 86400)
    # An empty key is an error: it is usually a secret that failed to load.
    key = os.environ.get("LLAMAPY_API_KEY") if options.api_key is None else options.api_key
    allowed = options.allow_host, options.allow_origin
    listener, access = listen(options.host, port, key and key.strip(), *allowed)
    with listener, load_model(options) as model:
        asyncio.run(serve(model, _public_name(options.model), listener, access, queue, grace))


def _public_name(source: str) -> str:
    """A hub id, or a path's last part: clients have no business with the rest."""
    return printable(os.path.basename(os.path.abspath(source)) if Path(source).exists() else source)
