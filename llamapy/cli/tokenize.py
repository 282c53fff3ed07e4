"""`llamapy tokenize`: show the tokens that a model gets for a text."""

import json
import sys
from argparse import Namespace

from ..formats.locate import open_tokenizer
from ..progress import printable
from .common import progress_bars, read_text


def main(options: Namespace) -> None:
    text = options.prompt if options.file is None else read_text(options.file)
    with progress_bars() as progress:
        tokenizer = open_tokenizer(options.model, options.tokenizer, progress)
    ids = tokenizer.encode(text, bos=tokenizer.adds_bos and not options.no_bos)
    spellings = {token: tokenizer.spelling(token) for token in set(ids)}
    if options.json:
        print(json.dumps({"ids": ids, "pieces": [spellings[token] for token in ids]}))
    else:
        lines = {token: f"{token:>6}  {printable(spelling)}\n" for token, spelling in spellings.items()}
        sys.stdout.write("".join(lines[token] for token in ids))
