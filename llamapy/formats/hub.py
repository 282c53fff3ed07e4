"""Fetching a model from the Hugging Face hub, into the hub's usual cache."""

import io
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import tqdm

from ..errors import Error
from ..progress import Progress

_NEEDED = [
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def download(hub_id: str, progress: Progress) -> Path:
    received = 0

    class Bar(tqdm):
        """Passes on the count of bytes, and prints nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal received
            if self.unit == "B" and self.total:
                received = max(received, self.n)  # the hub counts twice: bytes transferred, and written
                progress("downloading", min(received, self.total), self.total)

    try:
        return Path(snapshot_download(hub_id, allow_patterns=_NEEDED, tqdm_class=Bar))
    except errors.GatedRepoError:
        raise Error(
            f"{hub_id} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Error(
            f"{hub_id} is neither a path here nor a model that you can see on huggingface.co"
        ) from None
    except Exception as error:  # the network can fail in as many ways as its libraries have exceptions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"{hub_id} is no path here, and downloading it failed: {cause}") from error
