"""What a dtype means for each matrix. Most are one format for all. The mixes follow llama.cpp's, so that a
file is as large as its name leads people to expect."""

from typing import Any

from .formats import FORMATS, IQ4_NL, IQ4_XS, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Format

MIXES = {"q4_k_m": Q4_K, "q5_k_m": Q5_K, "q6_k": Q6_K, "iq4_xs": IQ4_XS}  # each with its narrowest format
FILE_TYPES = {"q4_k_m": 15, "q5_k_m": 17, "q6_k": 18, "iq4_xs": 30}  # as GGUF numbers them
QUANTIZED_DTYPES = "q8_0", "q4_0", *MIXES
DTYPES = "f32", "f16", "bf16", *QUANTIZED_DTYPES
_FOR_OTHER_WIDTHS = {IQ4_XS: IQ4_NL, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}


def usual_format(dtype: str) -> Format:
    return MIXES.get(dtype) or FORMATS[dtype]


def fitting(format: Format, columns: int) -> Format:
    """Or one that is as precise, if the rows are not whole blocks of 256."""
    return _FOR_OTHER_WIDTHS.get(format, format) if columns % format.columns else format


def matrix_format(dtype: str, name: str, config: Any, calibrated: bool = False) -> Format:
    format = usual_format(dtype)
    if name == ("token_embedding" if config.tied_classifier else "classifier"):
        # Few bits cost most in the classifier, whose errors no later layer evens out.
        return Q6_K if dtype in MIXES else Q8_0 if format is Q4_0 else format
    if dtype not in MIXES or not name.startswith("layers."):
        return format
    _, number, role = name.split(".")
    index, eighth, role = int(number), config.n_layers // 8, role.removeprefix("expert_")
    if getattr(config, "n_experts", 0) == 8:  # attention is then a small part of the model
        if role in ("wk", "wv"):
            return Q8_0
        if role == "wo" and format.bits != 6:
            return Q5_K
    if format is IQ4_XS:
        is_shared = role == "wv" and config.n_heads >= 4 * config.n_kv_heads
        return Q5_K if is_shared or (role == "w2" and index < eighth and not calibrated) else format
    gets_more = index < eighth or index >= 7 * config.n_layers // 8 or (index - eighth) % 3 == 2
    return Q6_K if role in ("wv", "w2") and gets_more else format
