"""How slow work reports on itself. The library prints nothing; a front end shows these."""

import logging
from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # (what is being done, bytes done, bytes in all)

notice = logging.getLogger("llamapy").info


def no_progress(task: str, done: int, total: int) -> None:
    pass
