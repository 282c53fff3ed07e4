"""`Model.perplexity` against the same sums over `transformers`' logits."""

import numpy as np
import pytest
import torch
from support import mean_kl, prose, reference_logits

import llamapy
from llamapy import Error
from llamapy.analysis.perplexity import cut_into_windows

TEXT = prose(900) + "</s>"


@pytest.mark.parametrize(("source", "context"), [("tiny", 33), ("llama_2", 600)])
def test_the_second_half_of_each_chunk_is_scored(request, source, context):
    folder = request.getfixturevalue(source)
    model, narrow = llamapy.load(folder), llamapy.load(folder, quantize="q4_0")
    tokens = model.tokenizer.encode(TEXT, model.tokenizer.adds_bos, control_tokens=False)
    losses, divergences, scored = [], [], slice(context // 2, -1)
    for start in range(0, 3 * context, context):
        chunk = tokens[start : start + context]
        chunk[0] = 1 if source == "llama_2" else chunk[0]  # BOS
        logits = reference_logits(folder, chunk)[scored]
        losses.append(
            torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(chunk[1:][context // 2 :]))
        )
        divergences.append(mean_kl(logits, narrow.logits(chunk)[scored]))

    result = narrow.perplexity(TEXT, context, 3, against=model)
    assert (result.chunks, result.tokens) == (3, 3 * len(logits))
    assert result.reference_perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert result.kl_divergence == pytest.approx(np.mean(divergences), rel=1e-3)
    assert model.perplexity(TEXT, context, 3).perplexity == result.reference_perplexity
    assert model.cache.used_pages == 0


def test_a_model_against_itself(tiny):
    model = llamapy.load(tiny)
    result = model.perplexity(TEXT, against=model)
    assert (result.kl_divergence, result.same_top_token, result.tokens) == (0, 1, 255 * result.chunks)


def test_what_cannot_be_measured(tiny, llama_2):
    model = llamapy.load(tiny)
    for arguments, message in [
        (["###"], "has 3 tokens, but a chunk needs 512"),
        ([TEXT, 701], "context is 701"),
        ([TEXT, 2], "context is 2"),
        ([TEXT, 64, 0], "chunks is 0"),
        ([TEXT, 64, 1, llamapy.load(llama_2)], "tokenise this text differently"),
    ]:
        with pytest.raises(Error, match=message):
            model.perplexity(*arguments)


def test_the_first_chunks_need_only_the_start_of_the_text(tiny):
    model, text = llamapy.load(tiny), " jumps" * 20_000
    windows = cut_into_windows(model.tokenizer, text, 512, None)[:9]
    assert cut_into_windows(model.tokenizer, text + "\udcff", 512, 9) == windows
