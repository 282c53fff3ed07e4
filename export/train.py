"""Train a tokenizer and a tiny LLaMA on a text file, in a few minutes on a CPU.

    python export/train.py book.txt models/book
    llamapy export models/book/ckpt.pt models/book.bin
    llamapy run models/book.bin -i "Once"

Ctrl-C ends the training early, and still saves the model.
"""

import argparse
import io
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile

import torch
from model import ModelArgs, Transformer
from rich.console import Console
from rich.progress import Progress
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import Tensor

from llamapy.cli.arguments import Parser
from llamapy.cli.common import read_text
from llamapy.errors import Error, whole_number
from llamapy.formats.diagnose import about
from llamapy.progress import printable
from llamapy.system.files import nearest_folder, write_atomically
from llamapy.system.inputs import Inputs

CONTEXT = 256  # tokens in a training example, and so the longest text that the model can write
BATCH = 16  # examples in a step
HEAD_SIZE = 32
LEARNING_RATE = 3e-3
MIN_TOKENS = 10 * (CONTEXT + 1)  # a tenth of the text is held out, and must hold one example
BOS = 1


def train_tokenizer(text: str) -> bytes:
    """BPE with Llama 2's settings. It has a piece for each character, and up to 750 longer ones."""
    model, text = io.BytesIO(), text.replace("▅", "?")  # the library skips any part that has this character
    SentencePieceTrainer.train(
        sentence_iterator=(text[start : start + 1000] for start in range(0, len(text), 1000)),
        model_writer=model,
        model_type="bpe",
        vocab_size=3 + 256 + len(set(text)) + 750,  # control tokens, bytes, characters and longer pieces
        hard_vocab_limit=False,  # a short text may have fewer
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def new_model(args: ModelArgs) -> Transformer:
    model = Transformer(args)
    model.output.weight = model.tok_embeddings.weight  # a tied classifier has fewer weights to learn
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.02)
    return model


def loss_on(model: Transformer, tokens: Tensor) -> Tensor:
    """The mean of -log(probability of the true next token), over a batch of random excerpts."""
    starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
    excerpts = tokens[starts + torch.arange(CONTEXT + 1)]  # (BATCH, CONTEXT + 1)
    excerpts[:, 0] = BOS  # as every prompt will start
    logits = model(excerpts[:, :-1])  # (BATCH, CONTEXT, vocab_size)
    # Each position's target is the token after it.
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), excerpts[:, 1:].flatten())


def training_steps(model: Transformer, tokens: Tensor, steps: int) -> Iterator[float]:
    """Each step moves every weight a little, in the direction that lowers the loss. Yields the losses."""
    # AdamW sizes each weight's move by its recent slopes.
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(steps):
        # The moves grow for 30 steps, and then shrink to nothing.
        warm_up, decay = min((step + 1) / 30, 1), (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warm_up * decay
        loss = loss_on(model, tokens)
        optimizer.zero_grad()
        loss.backward()  # how the loss changes with each weight
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # so that one odd batch does little harm
        optimizer.step()
        yield loss.item()


def train(options: argparse.Namespace) -> None:
    steps, layers = whole_number("--steps", options.steps, 1), whole_number("--layers", options.layers, 1, 64)
    heads, text = whole_number("--heads", options.heads, 1, 64), read_text(options.text)
    folder = Path(options.folder).expanduser()
    checkpoint, tokenizer_file = (folder / name for name in ("ckpt.pt", "tokenizer.model"))
    if (checkpoint.exists() or tokenizer_file.exists()) and not options.force:
        raise Error(f"{folder} has a model already; name another folder, or give --force")
    with about(checkpoint):  # find out now, and not after the training, if it cannot be saved
        TemporaryFile(dir=nearest_folder(checkpoint)).close()
    too_short = Error(f"the text is too short: it needs {MIN_TOKENS:,} tokens, or about 10,000 characters")
    if len(text.strip()) < MIN_TOKENS:
        raise too_short

    tokenizer = SentencePieceProcessor(model_proto=(tokenizer_bytes := train_tokenizer(text)))
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < MIN_TOKENS:
        raise too_short
    seen, held_out = tokens.tensor_split([len(tokens) - len(tokens) // 10])

    torch.manual_seed(options.seed % 2**63)
    sizes = {"vocab_size": tokenizer.vocab_size(), "multiple_of": 32, "max_seq_len": CONTEXT}
    model = new_model(args := ModelArgs(heads * HEAD_SIZE, layers, heads, **sizes))
    weights = sum(weight.numel() for weight in model.parameters())
    print(f"{len(tokens):,} tokens, a vocabulary of {args.vocab_size:,}, {weights:,} weights", flush=True)

    bar = Progress(console=Console(stderr=True), disable=not sys.stderr.isatty())
    with suppress(KeyboardInterrupt), bar:
        task = bar.add_task("training", total=steps)
        for loss in training_steps(model, seen, steps):
            bar.update(task, advance=1, description=f"training, loss {loss:.2f}")

    torch.save({"model": model.state_dict(), "model_args": asdict(args)}, content := io.BytesIO())
    with about(checkpoint):
        write_atomically({checkpoint: [content.getvalue()], tokenizer_file: [tokenizer_bytes]})
    with torch.no_grad():
        losses = [sum(loss_on(model, part).item() for _ in range(8)) / 8 for part in (seen, held_out)]
    print("loss {:.2f} on the training text, {:.2f} on held-out text".format(*losses))
    print(printable(f"saved {checkpoint}"))


if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", help="a UTF-8 file; a megabyte is a good size")
    parser.add_argument("folder", help="gets ckpt.pt and tokenizer.model")
    parser.add_argument("--steps", type=int, default=800, metavar="N", help="default: 800")
    parser.add_argument("--layers", type=int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--heads", type=int, default=4, metavar="N", help="each adds 32 to dim; default: 4")
    parser.add_argument("-s", "--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--force", action="store_true", help="replace the model in that folder")
    try:
        with Inputs():  # so that the text is never among the files that get replaced
            train(parser.parse_args())
    except Error as error:
        sys.exit(f"train.py: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
