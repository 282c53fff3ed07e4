"""What users may type."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any, NoReturn

MODEL_HELP = "a .bin, GGUF or PyTorch file, a Hugging Face or Meta folder, or a hub id (owner/name[/file])"
_TEXT_OPTIONS = {"-i": "--prompt", "-y": "--system"} | {
    name: name for name in ("--prompt", "--system", "--stop")
}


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
        subparser.add_argument(
            "-z", "--tokenizer", metavar="FILE", help="tokenizer.bin, .model, .json or GGUF"
        )
        return subparser

    run, chat = command("run", "continue a prompt"), command("chat", "have a conversation")
    batch = command("batch", "complete every line of a JSON Lines file")
    for subparser in run, chat:
        _add_text_options(subparser, required=False)
        _add_run_options(subparser)
    batch.add_argument("-f", "--file", required=True, help="JSON Lines; - is standard input")
    batch.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="JSON Lines; resumed if it exists"
    )
    batch.add_argument("--force", action="store_true", help="start again, and replace the output")
    batch.add_argument("--ray", metavar="ADDRESS", help="spread the job over this Ray cluster")
    for subparser in run, chat, batch:
        _add_sampling_options(subparser)

    export = command("export", "convert a model to another format")
    export.add_argument("output", metavar="OUTPUT")
    export.add_argument("--dtype", choices=["f32", "f16", "bf16", "q8_0", "q4_0"], help="default: as stored")
    export.add_argument(
        "--format",
        choices=["bin", "llama2c-v0", "llama2c-v1", "llama2c-v2", "gguf", "hf"],
        help="default: gguf for a .gguf name, else bin",
    )
    export.add_argument("--force", action="store_true", help="replace a different file of that name")

    info = command("info", "describe a model, and how it would run here")
    tokenize = command("tokenize", "show the ids and pieces of a text; MODEL may be a bare tokenizer")
    _add_text_options(tokenize, required=True)
    tokenize.add_argument("--no-bos", action="store_true", help="leave out the BOS that the model would get")

    perplexity = command("perplexity", "measure how well a model predicts a text, as llama.cpp does")
    perplexity.add_argument("-f", "--file", required=True, help="a UTF-8 text; - is standard input")
    perplexity.add_argument("--chunks", type=int, metavar="N", help="score only the first N; default: all")
    perplexity.add_argument("--against", metavar="MODEL", help="add the KL divergence from this model")

    bench = command("bench", "measure prefill and decode speed")
    bench.add_argument("--sequences", type=int, metavar="N", help="also decode N sequences at once")
    bench.add_argument("--prompt-tokens", type=int, metavar="N", help="default: 512, or what fits")
    bench.add_argument(
        "--max-tokens", type=int, metavar="N", help="tokens to decode; default: 128, or what fits"
    )

    for subparser in (run, chat, batch, info, perplexity, bench):
        subparser.add_argument("--threads", type=int, metavar="N", help="default: the usable physical cores")
        context = (
            "tokens in a chunk; default: 512"
            if subparser is perplexity
            else "default and limit: the trained length"
        )
        subparser.add_argument("--context", type=int, metavar="N", help=context)
        subparser.add_argument("--quantize", choices=["q8_0", "q4_0"], help="quantise while loading")
        subparser.add_argument("--cache-memory", metavar="SIZE", help="the KV cache's limit, such as 2GB")
        guessing = subparser.add_mutually_exclusive_group().add_argument
        guessing("--draft", metavar="MODEL", help="guess ahead with this small model; the text is the same")
        guessing("--no-speculate", dest="speculate", action="store_false", help="do not guess ahead")
    for subparser in (export, info, tokenize, perplexity, bench):
        subparser.add_argument("--json", action="store_true", help="print the report as JSON")

    if argv and argv[0] not in (*commands.choices, "-h", "--help"):
        argv = ["run", *argv]
    options = parser.parse_args(_attach_texts(argv))
    if options.command == "run" and options.mode == "chat":
        options.command = "chat"
    return options


def _add_text_options(parser: ArgumentParser, required: bool) -> None:
    text = parser.add_mutually_exclusive_group(required=required)
    text.add_argument("-i", "--prompt", metavar="TEXT")
    text.add_argument("-f", "--file", help="read the text from a UTF-8 file; - is standard input")


def _add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "--steps",
        type=int,
        metavar="N",
        help="positions, the prompt's included; 0 is the whole context",
    )
    add("-y", "--system", metavar="TEXT", help="the system prompt of a chat")
    add("-m", "--mode", choices=["generate", "chat"], help="as in llama2.c: `run -m chat` is `chat`")
    add(
        "--session",
        metavar="FILE",
        help="load the KV cache from this file if it exists, and save it at the end",
    )
    add("--no-echo", action="store_true", help="print the continuation alone")


def _add_sampling_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling", "A chat's defaults come from its model.").add_argument
    add("-t", "--temperature", type=float, metavar="T", help="0 is argmax; default: 1.0, or 0.7 in a chat")
    add("-p", "--top-p", type=float, metavar="P", help="0 or 1 turns it off; default: 0.9")
    add("-s", "--seed", type=int, default=0, metavar="N", help="default, or 0: random")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="new tokens; default: 256, or no limit in a chat or with -n",
    )
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 turns it off")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the likeliest")
    add(
        "--repeat-penalty",
        type=float,
        metavar="X",
        help="weaken the tokens of the text so far; 1 turns it off",
    )
    add("--presence-penalty", type=float, metavar="X", help="subtract from each generated token's logit")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time that it was generated")
    add("--logit-bias", type=_bias, action="append", default=[], metavar="ID=X", help="may be repeated")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--json-schema", metavar="FILE", help="write only JSON that fits this schema")


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a token id and a number, such as 15043=-2.5") from None


def _attach_texts(argv: list[str]) -> list[str]:
    """Make `-i TEXT` one argument, so that a text which starts with a dash is not taken for an option."""
    attached, rest = [], iter(argv)
    for argument in rest:
        text = next(rest, None) if argument in _TEXT_OPTIONS else None
        attached.append(argument if text is None else f"{_TEXT_OPTIONS[argument]}={text}")
    return attached
