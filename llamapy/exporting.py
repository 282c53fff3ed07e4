"""Writing a checkpoint to disk in another format, without harming any file."""

import os
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from xxhash import xxh3_128

from .calibration import Calibration, calibrated, check_calibratable
from .chat.named_templates import template_text
from .chat.template import ChatTemplate
from .convert.dtypes import choose_formats, converted
from .convert.memory import made_in_order
from .errors import Error, whole_number
from .formats.checkpoint import Checkpoint
from .formats.diagnose import about
from .formats.gguf.labels import dtype_in_name, labelled
from .formats.locate import PathLike, open_checkpoint
from .formats.targets import TARGETS, Files
from .progress import Progress, no_progress
from .quant.recipes import MIXES
from .system.files import CHECKSUM, CHECKSUM_START, Part, nearest_folder, write_atomically
from .system.inputs import Inputs, check_not_input, is_input


class Sizes(NamedTuple):
    source_bytes: int
    files: dict[Path, int]  # with their sizes


class Exported(Sizes):
    calibration: Calibration | None = None


def export(
    source: PathLike,
    output: PathLike,
    dtype: str | None = None,
    *,
    format: str | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
    calibrate: bool = False,
    calibration_text: str | None = None,
    seed: int = 0,
    chat_template: str | None = None,
    lora: PathLike | None = None,
    progress: Progress = no_progress,
) -> Exported:
    """Write anything that `load` opens in a file format, in `dtype`, as a GGUF's name says, or as stored."""
    path = Path(output).expanduser()
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "bin")
    dtype = dtype.lower() if isinstance(dtype, str) else dtype
    if format not in TARGETS:
        raise Error(f"the format {format!r} is unknown; choose from {', '.join(TARGETS)}")
    if dtype not in (None, *(dtypes := TARGETS[format].dtypes)):
        raise Error(f"the {format} format cannot have the dtype {dtype!r}; choose from {', '.join(dtypes)}")
    _check_calibration(calibrate, calibration_text, seed)
    template = chat_template and template_text(chat_template)

    with Inputs() as inputs, ExitStack() as stack:
        original = open_checkpoint(source, tokenizer, progress, lora=lora).with_template(template)
        if template:
            ChatTemplate(template, original.tokenizer)  # a damaged one must not be stored
        if format == "gguf" and not dtype:
            with about(path):
                dtype = dtype_in_name(path, original)
        if calibrate and dtype not in ("q4_0", *MIXES):
            raise Error(f"calibration is for few bits; give --dtype q4_0, {', '.join(MIXES)}")
        model = converted(original, choose_formats(original, dtype, format))
        name = os.path.basename(os.path.abspath(source))
        model = labelled(model, dtype, name if format == "gguf" else None)
        with about(path):
            files, calibration = TARGETS[format].files(model, path), None
        if dtype and calibrate:  # it takes minutes, so whatever would be refused afterwards is refused first
            check_calibratable(original, model)
            with about(path):
                check_not_input(path)
                if _is_taken(path, original) and not force:
                    raise Error("a file has this name; give --force to replace it")
                scratch = stack.enter_context(TemporaryFile(dir=nearest_folder(path)))
            model, calibration = calibrated(
                original, model, dtype, calibration_text, int(seed), scratch, progress
            )
            files = TARGETS[format].files(model, path)
        exported = _write(original, inputs, files, path, force, progress)
    exported.calibration = calibration
    return exported


def _check_calibration(calibrate: bool, text: str | None, seed: int) -> None:
    if not isinstance(calibrate, bool) or not isinstance(text, str | None):
        raise Error("calibrate must be True or False, and calibration_text a string: the text itself")
    if (whole_number("the seed", seed, 0) or text is not None) and not calibrate:
        raise Error("a seed or a text is only used to calibrate; give --calibrate")
    if text is not None and not text.strip():
        raise Error("the text to calibrate on is empty; give none, and the model writes its own")


def _is_taken(path: Path, source: Checkpoint) -> bool:
    """By a file that `force` may replace."""
    if not path.exists():
        return False
    if not path.is_file():
        raise Error("this exists and is not a file; name the file to write")
    if any(path.samefile(file) for file in source.files):
        raise Error("this is the source; choose another name for the output")
    return True


def _write(
    source: Checkpoint, inputs: Inputs, files: Files, output: Path, force: bool, progress: Progress
) -> Exported:
    sizes = {path: sum(part.size for part in parts) for path, parts in files.items()}
    done, total = 0, sum(sizes.values())

    def chunks(parts: list[Part]) -> Generator[memoryview]:
        nonlocal done
        checksum = xxh3_128()
        with closing(made_in_order(parts)) as made:
            for part, chunk in zip(parts, made, strict=True):
                if part is CHECKSUM_START:
                    checksum.reset()
                yield memoryview(checksum.digest()) if part is CHECKSUM else chunk.data
                checksum.update(chunk.data)
                done += len(chunk)
                progress("converting", done, total)
        inputs.check_unchanged()

    def is_written(path: Path) -> bool:
        with path.open("rb") as file, closing(chunks(files[path])) as expected:
            return path.stat().st_size == sizes[path] and all(file.read(len(c)) == bytes(c) for c in expected)

    for path in sorted(files, key=sizes.__getitem__):  # what is quick to refuse comes first
        with about(path):
            if _is_taken(path, source) and (is_input(path) or not force):
                if not is_written(path):
                    check_not_input(path)
                    raise Error("a different file has this name; give --force to replace it")
                del files[path]
    with about(output), ExitStack() as stack:
        write_atomically({path: stack.enter_context(closing(chunks(parts))) for path, parts in files.items()})
    return Exported(sum(file.stat().st_size for file in source.files), sizes)
