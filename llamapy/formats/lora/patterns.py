"""Matching the regular expressions of an adapter's settings. One can take hours, so a helper process does."""

import re


def first_matches(patterns: list[str], modules: list[str]) -> list[str | None]:
    """For each module, the first pattern that matches its name's last parts."""
    compiled = {pattern: re.compile(rf"(.*\.)?({pattern})$") for pattern in patterns}
    return [next((key for key, x in compiled.items() if x.match(module)), None) for module in modules]
