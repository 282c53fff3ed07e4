"""A model as plain NumPy arrays and lists, to run with `backends/reference.py` and no engine."""

from typing import NamedTuple

from ..families.assembly import assemble_weights
from ..formats.locate import PathLike, open_checkpoint
from ..model import Config, TransformerWeights
from ..tokenizer import TypedBPE
from ..tokenizer.scored_bpe import ByteLevelBPE, ScoredBPE
from ..tokenizer.splits import SPLITS
from ..tokenizer.tokenizer_json import scores_from_merges
from .resources import at_context


class PlainTokenizer(NamedTuple):
    bpe: ScoredBPE
    pieces: list[bytes]  # each token's text
    start_ids: list[int]  # the tokens that this model expects before a text, if any
    stop_ids: list[int]  # and those with which it ends one


def load_plain(source: PathLike) -> tuple[Config, TransformerWeights, PlainTokenizer]:
    """The source is anything that `llamapy.load` opens. Every weight becomes float32."""
    model = at_context(open_checkpoint(source), None)
    arrays = {name: x.array() for name, x in model.tensors.items()}
    vocabulary = model.tokenizer.vocabulary()
    pieces = list(map(model.tokenizer.piece, range(model.tokenizer.vocab_size)))
    if vocabulary.merges:  # ranking the pieces by the merges that make them gives the same tokens
        scores = scores_from_merges(vocabulary.spellings, [x.replace(" ", "") for x in vocabulary.merges])
        bpe: ScoredBPE = ByteLevelBPE(pieces, scores, SPLITS[str(vocabulary.split)].patterns)
    else:
        bpe = TypedBPE.of(vocabulary).bpe
    tokenizer = PlainTokenizer(bpe, pieces, model.tokenizer.prefix, model.ending_ids())
    return model.config, assemble_weights(model.config, arrays), tokenizer
