"""A trace's facts as one HTML page that needs no other file."""

import base64
import hashlib
import json
from importlib.resources import read_text
from string import Template
from typing import Any

MARK = b"<!doctype html><!-- llamapy trace -->"  # how a page starts


def trace_page(facts: dict[str, Any]) -> bytes:
    """Texts reach the page only as JSON, from which its script makes text nodes."""
    page, style, script = (read_text(str(__package__), f"trace.{kind}") for kind in ("html", "css", "js"))
    data = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")  # so none can end the element
    # The browser then runs our own script and style, and neither runs nor fetches anything else.
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    return MARK + Template(page).substitute(policy=policy, style=style, script=script, data=data).encode()


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
