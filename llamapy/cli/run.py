"""`llamapy run`: continue a prompt."""

from argparse import Namespace

from ..errors import Error
from ..progress import notice
from ..sampling.options import Options
from .common import load_model, read_text
from .generation import Printer, check_ending, open_session, sampling_options, tokens_allowed, write


def main(options: Namespace) -> None:
    prompt = (options.prompt or "") if options.file is None else read_text(options.file)
    sampling, printer = sampling_options(options), Printer()
    if options.steps is None and options.max_tokens is None:
        options.max_tokens = Options.max_tokens
    with load_model(options) as model:
        tokens = model.prompt_tokens(prompt)
        session = open_session(model, options.session)
        if session.messages:
            raise Error(f"{options.session}: this session holds a conversation; go on with `llamapy chat`")
        stream = model.stream(tokens, tokens_allowed(options, len(tokens)), **sampling)
        write("" if options.no_echo else prompt)
        printer.show(stream)
        write("\n")

        if session.tokens:
            cached = stream.result().cached_tokens
            notice(f"{cached} of the prompt's {len(tokens)} tokens came from the session")
        if options.session is not None:
            model.save_session(options.session, tokens + stream.tokens)
        check_ending(options, stream, model.context)
        printer.report()
