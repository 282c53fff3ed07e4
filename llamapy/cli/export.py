"""`llamapy export`: convert a model to another format."""

from argparse import Namespace
from dataclasses import asdict

from ..exporting import export
from ..progress import megabytes
from .common import chat_template, exit_on_signals, print_report, progress_bars, read_text


def main(options: Namespace) -> None:
    exit_on_signals()
    text = read_text(options.calibrate) if isinstance(options.calibrate, str) else None
    with progress_bars(smallest=1) as progress:
        exported = export(
            options.model,
            options.output,
            options.dtype,
            format=options.format,
            tokenizer=options.tokenizer,
            force=options.force,
            calibrate=options.calibrate is not False,
            calibration_text=text,
            seed=options.seed,
            chat_template=chat_template(options),
            lora=options.lora,
            progress=progress,
        )
    source_bytes, files = exported
    sizes = {str(path): size for path, size in files.items()}
    total = sum(sizes.values())
    facts = {"output": options.output, "bytes": total, "source_bytes": source_bytes, "files": sizes}
    listed = {f"from {options.model}": source_bytes} | {f"to {path}": size for path, size in sizes.items()}
    lines = {label: megabytes(size) for label, size in listed.items()}
    if report := exported.calibration:
        facts["calibration"] = asdict(report)
        lines["calibrated on"] = f"{report.tokens:,} tokens"
        lines["KL divergence"] = f"{report.kl_divergence:.4f} on {report.held_out_tokens:,} other tokens"
        lines["without calibration"] = f"{report.uncalibrated_kl_divergence:.4f}"
    print_report(options, facts, lines)
