"""Writing a checkpoint to disk in another format, without harming any file."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from .convert import choose_formats, converted, made_in_order
from .errors import Error
from .files import Part, write_atomically
from .formats.checkpoint import Checkpoint
from .formats.diagnose import about
from .formats.locate import PathLike, open_checkpoint
from .formats.targets import TARGETS
from .progress import Progress, no_progress


class Exported(NamedTuple):
    source_bytes: int
    files: dict[Path, int]  # with their sizes


def export(
    source: PathLike,
    output: PathLike,
    dtype: str | None = None,
    *,
    format: str | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
    progress: Progress = no_progress,
) -> Exported:
    """Write anything that `load` opens in a file format, with its matrices in `dtype` or as stored."""
    path = Path(output).expanduser()
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "bin")
    if format not in TARGETS:
        raise Error(f"the format {format!r} is unknown; choose from {', '.join(TARGETS)}")
    if dtype not in (None, *(dtypes := TARGETS[format].dtypes)):
        raise Error(f"the {format} format cannot have the dtype {dtype!r}; choose from {', '.join(dtypes)}")
    return _write(open_checkpoint(source, tokenizer, progress), path, dtype, format, force, progress)


def _write(
    source: Checkpoint, output: Path, dtype: str | None, target: str, force: bool, progress: Progress
) -> Exported:
    model = converted(source, choose_formats(source, dtype, target))
    with about(output):
        files = TARGETS[target].files(model, output)
    sizes = {path: sum(part.size for part in parts) for path, parts in files.items()}
    done, total = 0, sum(sizes.values())

    def chunks(parts: list[Part]) -> Generator[memoryview, None, None]:
        nonlocal done
        with closing(made_in_order(parts)) as made:
            for chunk in made:
                yield chunk.data
                done += len(chunk)
                progress("converting", done, total)

    def is_written(path: Path) -> bool:
        with path.open("rb") as file, closing(chunks(files[path])) as expected:
            return path.stat().st_size == sizes[path] and all(file.read(len(c)) == bytes(c) for c in expected)

    for path in sorted(files, key=sizes.__getitem__):  # what is quick to refuse comes first
        with about(path):
            if not path.exists():
                continue
            if not path.is_file():
                raise Error("this exists and is not a file; name the file to write")
            if any(path.samefile(file) for file in source.files):
                raise Error("this is the source; choose another name for the output")
            if not force:
                if not is_written(path):
                    raise Error("a different file has this name; give --force to replace it")
                del files[path]
    with about(output), ExitStack() as stack:
        write_atomically({path: stack.enter_context(closing(chunks(parts))) for path, parts in files.items()})
    return Exported(sum(file.stat().st_size for file in source.files), sizes)
