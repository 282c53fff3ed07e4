"""What users may type."""

from argparse import ArgumentParser, Namespace
from typing import Any, NoReturn

MODEL_HELP = "a llamapy or llama2.c .bin, a Hugging Face folder, or a hub id (owner/name)"
_TEXT_OPTIONS = {"-i": "--prompt", "--prompt": "--prompt", "-y": "--system", "--stop": "--stop"}


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"llamapy: {message}; see `{self.prog} --help`\n")


def parse(argv: list[str]) -> Namespace:
    parser = Parser(
        prog="llamapy", description="Run LLaMA models on a CPU. `llamapy MODEL` is `llamapy run MODEL`."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("model", metavar="SOURCE" if name == "export" else "MODEL", help=MODEL_HELP)
        subparser.add_argument("-z", "--tokenizer", metavar="FILE", help="tokenizer.bin, .model or .json")
        return subparser

    run = command("run", "continue a prompt")
    _add_generation_options(run)

    export = command("export", "convert a model to one .bin file")
    export.add_argument("output", metavar="OUTPUT")
    export.add_argument("--dtype", choices=["f32", "f16", "bf16", "q8_0", "q4_0"], help="default: as stored")
    export.add_argument("--format", choices=["bin"], default="bin")
    export.add_argument("--force", action="store_true", help="replace a different file of that name")

    info = command("info", "describe a model, and how it would run here")
    bench = command("bench", "measure prefill and decode speed")
    bench.add_argument("--prompt-tokens", type=int, metavar="N", help="default: 512, or what fits")
    bench.add_argument(
        "--max-tokens", type=int, metavar="N", help="tokens to decode; default: 128, or what fits"
    )

    for subparser in (run, info, bench):
        subparser.add_argument("--threads", type=int, metavar="N", help="default: the usable physical cores")
        subparser.add_argument(
            "--context", type=int, metavar="N", help="default and limit: the trained length"
        )
        subparser.add_argument("--quantize", choices=["q8_0", "q4_0"], help="quantise while loading")
    for subparser in (export, info, bench):
        subparser.add_argument("--json", action="store_true", help="print the report as JSON")

    if argv and argv[0] not in (*commands.choices, "-h", "--help"):
        argv = ["run", *argv]
    return parser.parse_args(_attach_texts(argv))


def _add_generation_options(parser: ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("-i", "--prompt", default="", metavar="TEXT")
    prompt.add_argument("-f", "--file", help="read the prompt from a UTF-8 file; - is standard input")
    add = parser.add_argument
    add("-t", "--temperature", type=float, default=1.0, metavar="T", help="0 is argmax; default: 1.0")
    add("-p", "--top-p", type=float, default=0.9, metavar="P", help="0 or 1 turns it off; default: 0.9")
    add("-s", "--seed", type=int, default=0, metavar="N", help="default, or 0: random")
    add(
        "-n",
        "--steps",
        type=int,
        metavar="N",
        help="positions, the prompt's included; 0 is the whole context",
    )
    add("--max-tokens", type=int, metavar="N", help="new tokens; default: 256, unless -n is given")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--no-echo", action="store_true", help="print the continuation alone")
    add("-m", "--mode", choices=["generate"], default="generate", help="as in llama2.c")
    add("-y", "--system", metavar="TEXT", help="as in llama2.c, where the mode `generate` does not use it")


def _attach_texts(argv: list[str]) -> list[str]:
    """Make `-i TEXT` one argument, so that a text which starts with a dash is not taken for an option."""
    attached, rest = [], iter(argv)
    for argument in rest:
        text = next(rest, None) if argument in _TEXT_OPTIONS else None
        attached.append(argument if text is None else f"{_TEXT_OPTIONS[argument]}={text}")
    return attached
