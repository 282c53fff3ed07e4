"""What users may type."""

from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

# As in `quant/recipes.py`, which would make --help wait for NumPy.
QUANTIZED_DTYPES = "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs"
DTYPES = "f32", "f16", "bf16", *QUANTIZED_DTYPES
HUB_ID = "owner/name[/file][:Q4_K_M][@revision]"
MODEL_HELP = (
    f"a .bin, GGUF or PyTorch file, a Hugging Face or Meta folder, an adapter, or a hub id ({HUB_ID})"
)
DEVICE_HELP = "cuda: an NVIDIA GPU; numpy: the slow reference, which compiles nothing"
_TEXT_OPTIONS = {"-i": "--prompt", "-y": "--system"}
_TEXT_OPTIONS |= {name: name for name in ("--prompt", "--system", "--stop", "--regex")}


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"llamapy: {message}; see `{self.prog} --help`\n")


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # slow to import

        print("llamapy", version("llamapy"))
        parser.exit()


def parse(argv: list[str]) -> Namespace:
    parser = Parser(prog="llamapy", description="Run LLaMA models. `llamapy MODEL` is `llamapy run MODEL`.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    known: dict[str, tuple[str, tuple[Callable[[ArgumentParser], None], ...]]] = {}

    def command(name: str, summary: str, *option_groups: Callable[[ArgumentParser], None]) -> None:
        known[name] = summary, option_groups

    generating = _optional_text, _run, sampling, _loading
    command("run", "answer a question, or continue a prompt", _model, _question, *generating)
    command("chat", "have a conversation", _model, *generating)
    command("list", "show the downloaded models that can run", _json)
    command("pull", "download a model from the Hugging Face hub", _pull, _json)
    command("batch", "complete every line of a JSON Lines file", _model, _batch, sampling, _loading)
    command("serve", "answer OpenAI's HTTP API", _model, _serve, _loading)
    command("export", "convert a model to another format", partial(_model, name="SOURCE"), _export, _json)
    command("info", "describe a model, and how it would run here", _model, _loading, _json)
    command("tokenize", "show a text's ids and pieces; MODEL may be a tokenizer", _model, _tokenize, _json)
    command("perplexity", "score how well a model predicts a text", _model, _perplexity, _json)
    command("bench", "measure prefill and decode speed", _model, _bench, _loading, _json)
    command("trace", "draw a prompt's way through the model, as a web page", _model, _trace, _loading, _json)
    command("graph", "show the recorded graph and its memory", _model, _graph, _loading, _json)
    command("ladder", "time one matmul, from the naive loop to the production kernel", _threads, _json)

    if argv and argv[0] not in (*known, "-h", "--help", "--version"):
        argv = ["run", *argv]
    for name in known.keys() & argv[:1] or known:  # making all the parsers would slow each start
        summary, option_groups = known[name]
        subparser = commands.add_parser(name, help=summary, description=summary)
        for add_options in option_groups:
            add_options(subparser)
    options = parser.parse_args(_attach_texts(argv))
    if options.command == "run" and options.question and (options.prompt is not None or options.mode):
        parser.error("give either a question, or a raw prompt with -i and -m")
    if options.command == "run" and options.mode == "chat":
        options.command = "chat"
    return options


def _model(parser: ArgumentParser, name: str = "MODEL") -> None:
    parser.add_argument("model", metavar=name, help=MODEL_HELP)
    parser.add_argument("-z", "--tokenizer", metavar="PATH", help="its file, or a model's folder or hub id")


def _question(parser: ArgumentParser) -> None:
    summary = "asked through the chat template. Piped input, or the file of -f, goes in front of it"
    parser.add_argument("question", nargs="*", metavar="QUESTION", help=summary)


def _pull(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=HUB_ID)
    _quantize(parser, "it need fit in memory only when quantised like this")


def _quantize(parser: ArgumentParser, summary: str) -> None:
    parser.add_argument("--quantize", type=str.lower, choices=QUANTIZED_DTYPES, help=summary)


def _template(parser: ArgumentParser) -> None:
    summary = "in place of the model's: a Jinja file, or chatml, llama2 or llama3"
    parser.add_argument("--chat-template", metavar="FILE_OR_NAME", help=summary)


def _lora(parser: ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="PATH", help="merge this PEFT adapter: a folder or a hub id")


def _threads(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: the usable physical cores")


def _loading(parser: ArgumentParser, context: str = "default and limit: the trained length") -> None:
    _threads(parser)
    parser.add_argument("--context", type=int, metavar="N", help=context)
    _quantize(parser, "quantise while loading")
    _template(parser)
    _lora(parser)
    parser.add_argument("--cache-memory", metavar="SIZE", help="the KV cache's limit, such as 2GB")
    parser.add_argument(
        "--cache-type",
        type=str.lower,
        choices=["auto", "q8_0"],
        default="auto",
        help="q8_0 halves the KV cache",
    )
    parser.add_argument(
        "--device", type=str.lower, choices=["cpu", "cuda", "numpy"], default="cpu", help=DEVICE_HELP
    )
    parser.add_argument("--gpu-layers", type=int, metavar="N", help="default with cuda: as many as fit")
    drafting = parser.add_mutually_exclusive_group().add_argument
    drafting("--draft", metavar="MODEL", help="let this small model draft the next tokens")
    drafting("--no-speculate", dest="speculate", action="store_false", default=None, help="make no drafts")
    parser.add_argument("--speculate", action="store_true", default=None, help="make drafts on any device")


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _text(parser: ArgumentParser, required: bool = True) -> None:
    text = parser.add_mutually_exclusive_group(required=required)
    text.add_argument("-i", "--prompt", metavar="TEXT", help="the text, as it is")
    text.add_argument("-f", "--file", help="read the text from a UTF-8 file; - is standard input")


_optional_text = partial(_text, required=False)


def _run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--steps", type=int, metavar="N", help="positions, the prompt's too; 0 is the whole context")
    add("-y", "--system", metavar="TEXT", help="the system prompt of a chat")
    add(
        "-m",
        "--mode",
        type=str.lower,
        choices=["generate", "chat"],
        help="as in llama2.c: `run -m chat` is `chat`",
    )
    add("--session", metavar="FILE", help="resume from this file, and save the cache and messages in it")
    add("--no-echo", action="store_true", help="print the continuation alone")


def sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling", "A chat's defaults come from its model.").add_argument
    add("-t", "--temperature", type=float, metavar="T", help="0 is argmax; default: 1.0, or 0.7 in a chat")
    add("-p", "--top-p", type=float, metavar="P", help="0 or 1 turns it off; default: 0.9")
    add("-s", "--seed", type=int, default=0, metavar="N", help="default, or 0: random")
    add(
        "--max-tokens", type=int, metavar="N", help="new ones; default: 256, or no limit in a chat or with -n"
    )
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 turns it off")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the likeliest")
    add("--repeat-penalty", type=float, metavar="X", help="weaken the tokens so far; 1 turns it off")
    add("--presence-penalty", type=float, metavar="X", help="subtract from each generated token's logit")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time that it was generated")
    add("--logit-bias", type=_bias, action="append", default=[], metavar="ID=X", help="may be repeated")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--special", action="store_true", help="also print the control tokens that frame a text or a turn")
    add("--json-schema", metavar="FILE", help="write only JSON that fits this schema")
    add("--regex", metavar="PATTERN", help="write only a text that matches this")
    add("--grammar", metavar="FILE", help="write only a text that this Lark grammar allows")
    add("--think", action=BooleanOptionalAction, help="in a chat; default: as the template has it")


def _batch(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", required=True, help="JSON Lines; - is standard input")
    add("-o", "--output", required=True, metavar="FILE", help="JSON Lines; resumed if it exists")
    add("--force", action="store_true", help="start again, and replace the output")
    add("--ray", metavar="ADDRESS", help="spread the job over this Ray cluster")


def _serve(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; any but a loopback address needs a key")
    add("--port", type=int, default=8080, metavar="N", help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help="default: $LLAMAPY_API_KEY, which other users cannot see")
    repeated = partial(add, action="append", default=[])
    repeated("--allow-host", metavar="NAME", help="accept this Host header, as from a proxy")
    repeated("--allow-origin", metavar="URL", help="let the web pages of this origin use the server")
    add("--queue", type=int, default=256, metavar="N", help="choices running or waiting; default: 256")
    add("--grace", type=int, default=25, metavar="SECONDS", help="to finish after SIGTERM; default: 25")


def _export(parser: ArgumentParser) -> None:
    add, formats = parser.add_argument, ["bin", "llama2c-v0", "llama2c-v1", "llama2c-v2", "gguf", "hf"]
    add("output", metavar="OUTPUT")
    _lora(parser)
    _template(parser)
    add("--dtype", type=str.lower, choices=DTYPES, help="default: as a GGUF output's name says, or as stored")
    add("--format", type=str.lower, choices=formats, help="default: gguf for a .gguf name, else bin")
    add("--force", action="store_true", help="replace a different file of that name")
    summary = "take minutes to make four to six bits more accurate, on text that the model writes or on this"
    add("--calibrate", nargs="?", const=True, default=False, metavar="TEXT_FILE", help=summary)
    add("-s", "--seed", type=int, default=0, metavar="N", help="of the text that it writes; default: 0")


def _tokenize(parser: ArgumentParser) -> None:
    _text(parser)
    parser.add_argument("--no-bos", action="store_true", help="leave out the BOS that the model would get")


def _perplexity(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", required=True, help="a UTF-8 text; - is standard input")
    add("--chunks", type=int, metavar="N", help="score only the first N; default: all")
    add("--against", metavar="MODEL", help="add the KL divergence from this model")
    _loading(parser, context="tokens in a chunk; default: 512")


def _bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--sequences", type=int, metavar="N", help="also decode N sequences at once")
    add("--prompt-tokens", type=int, metavar="N", help="default: 512, or what fits")
    add("--max-tokens", type=int, metavar="N", help="tokens to decode; default: 128, or what fits")


def _trace(parser: ArgumentParser) -> None:
    _text(parser)
    parser.add_argument("-o", "--output", default="trace.html", metavar="FILE", help="default: trace.html")


def _graph(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", type=str.lower, choices=["text", "mermaid"], default="text")
    add("--layers", type=int, metavar="N", help="show only the first N; default: all, or 8 in Mermaid")
    add("--fused", action="store_true", help="show the steps that the CPU makes of the graph")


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
