"""Small random models, written by `transformers` or straight from a format's description."""

import io
import itertools
import json
import random
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


def _tool_template(calls, key="arguments"):
    call = '{"name": "{{ c.function.name }}", "' + key + '": {{ c.function.arguments | tojson }}}'
    return "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}" + TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{% if 'tool_calls' in m %}" + calls.replace("CALL;", call) + "{% endif %}",
    )


_EACH = "{% for c in m.tool_calls %}"
TOOL_TEMPLATES = {
    "tagged": _tool_template(_EACH + "<call>\nCALL;\n</call>\n{% endfor %}"),
    "control tags": _tool_template(_EACH + "<|call|>\nCALL;\n<|done|>\n{% endfor %}"),
    "listed": _tool_template("[CALLS][" + _EACH + "CALL;{{ ']' if loop.last else ', ' }}{% endfor %}"),
    "bare": _tool_template(
        _EACH + "CALL;{{ '' if loop.last else raise_exception('one') }}{% endfor %}", "parameters"
    ),
}
_NAMED = "{{ c.function.name }}"
_QUOTING = (
    "{% macro write(x) %}{% if x is string %}<|q|>{{ x }}<|q|>{% elif x is mapping %}{{ '{' }}"
    "{% for key, value in x | dictsort %}{{ key }}:{{ write(value) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}{{ write(y) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
TOOL_TEMPLATES |= {
    "named": _tool_template(
        _EACH + "[CALLS]" + _NAMED + "[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "parameters": _tool_template(
        _EACH + "<call>" + _NAMED + "{% for key, value in c.function.arguments.items() %}<key>{{ key }}</key>"
        "<value>{{ value if value is string else value | tojson }}</value>{% endfor %}</call>{% endfor %}"
    ),
    "quoted": _QUOTING
    + _tool_template(_EACH + "<|call|>" + _NAMED + "{{ write(c.function.arguments) }}<|done|>{% endfor %}"),
}
AWKWARD = [
    "",
    " ",
    "  two  spaces ",
    "tabs\tand\r\nlines\n\n",
    "This is 🦙.cpp",
    "𒎗𓐍 日本語のテキスト، العربية",
    "e\u0301 é ﬁ Ⅷ ＡＢ \u200d\ufeff\u00a0\u2028",
    "👩‍👩‍👧‍👦 3333+777 Việt",
    "<s></s><unk><0x41><|im_end|>",
    "a\0b\x1b[0m",
]


def needs(module):
    """For the libraries that the `dev` extra leaves out on Python 3.15."""
    cause = "has no build for Python 3.15" if sys.version_info >= (3, 15) else "is not installed"
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} {cause}")


def llamapy_command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "llamapy", *map(str, arguments)], capture_output=True, timeout=300, **options
    )


def build_hf_model(folder, dtype="float32", shard_size="1GB", family="Llama", **settings):
    import tokenizers
    import torch
    import transformers

    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        ["the quick brown fox jumps over the lazy dog"] * 4,
        290,
        special_tokens=["<s>", "</s>"],
        show_progress=False,
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "vocab_size": 300,
        "hidden_size": 72,
        "intermediate_size": 172,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 700,
        "rope_theta": 500000.0,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    if family.startswith("Gemma"):  # which has two
        del defaults["rope_theta"]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**deepcopy(defaults | settings))
    )
    for name, weight in model.named_parameters():
        if "norm" in name or "scale" in name:
            weight.data.uniform_(0.5, 1.5).sub_(int(family == "Gemma3Text"))
        if "bias" in name or "sinks" in name:
            weight.data.normal_()
    for name, buffer in model.named_buffers():
        if "layer_scalar" in name:
            buffer.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return folder


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
LINEAR = {"rope_type": "linear", "factor": 4.0}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
MULTIPLIERS |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 44}
QWEN3_MOE = {"family": "Qwen3Moe", "num_experts": 37, "num_experts_per_tok": 4, "moe_intermediate_size": 20}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.25, 1.5], "long_factor": [2.0, 3.0, 5.0]}
PHI_4 = {"family": "Phi3", "partial_rotary_factor": 0.5, "rope_scaling": LONGROPE}
GEMMA = {"head_dim": 20, "sliding_window": 70, "final_logit_softcapping": 5.0} | ALTERNATING
GEMMA_4 = GEMMA | {"family": "Gemma4Text", "global_head_dim": 40, "hidden_size_per_layer_input": 0}
GEMMA_4 |= {"vocab_size_per_layer_input": 300}
GPT_OSS = {"family": "GptOss", "head_dim": 20, "sliding_window": 70, "initializer_range": 0.3} | EXPERTS
FAMILIES = {
    "llama": {},
    "llama tied": {"tie_word_embeddings": True},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 128}},
    "llama3 unusual": {
        "rope_scaling": LLAMA_3 | {"low_freq_factor": 0.1, "original_max_position_embeddings": 128}
    },
    "yarn": {"rope_scaling": YARN},
    "yarn attention_factor": {"rope_scaling": YARN | {"attention_factor": 1.3}},
    "yarn unusual": {
        "rope_scaling": YARN | {"beta_fast": 8.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "mistral": {"family": "Mistral", "sliding_window": 70},
    "mistral nemo": {"family": "Mistral", "sliding_window": None, "head_dim": 32},
    "qwen2": {"family": "Qwen2", "tie_word_embeddings": True},
    "qwen2 yarn": {"family": "Qwen2", "rope_scaling": YARN},
    "qwen2 window": {
        "family": "Qwen2",
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 0,
    },
    "qwen3": {"family": "Qwen3", "head_dim": 40},
    "smollm3": {"family": "SmolLM3", "num_hidden_layers": 5},
    "granite": {"family": "Granite"} | MULTIPLIERS,
    "granite moe": {"family": "GraniteMoe", "tie_word_embeddings": True} | MULTIPLIERS | EXPERTS,
    "mixtral": {"family": "Mixtral"} | EXPERTS,
    "qwen3 moe": QWEN3_MOE | {"norm_topk_prob": True},
    "ministral": {"family": "Ministral", "head_dim": 12, "sliding_window": 70} | ALTERNATING,
    "ministral3": {
        "family": "Ministral3",
        "head_dim": 20,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "phi3": {"family": "Phi3", "sliding_window": 70},
    "phi4 mini": PHI_4 | {"original_max_position_embeddings": 350},
    "gemma3": GEMMA | {"family": "Gemma3Text", "query_pre_attn_scalar": 20, "rope_scaling": LINEAR},
    "gemma4": GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4 e": GEMMA_4
    | {"hidden_size_per_layer_input": 10, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *ALTERNATING["layer_types"] * 2]},
    "gemma4 moe": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44},
    "gpt-oss": GPT_OSS | {"rope_parameters": YARN | {"truncate": False}},
}


def prose(words, seed=0):
    rng = random.Random(seed)
    choices = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "It's", "WE'LL"]
    choices += ["12345", "3.14", "é", "日本", *",.!()\n", "\n\n"]
    return "".join(rng.choice(choices) + rng.choice([" ", " ", "", "  "]) for _ in range(words))


def sentencepiece_model(**settings):
    """300 pieces, trained as Llama 2's were."""
    import sentencepiece

    model = io.BytesIO()
    defaults = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog and the other brown dogs"] * 9),
        model_writer=model,
        byte_fallback=True,
        minloglevel=2,
        **defaults | {"vocab_size": 300} | settings,
    )
    return model.getvalue()


def build_llama_2(folder, **settings):
    """A Hugging Face model that every format can hold."""
    plain = {"rope_theta": 10000.0, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2}
    build_hf_model(folder, **plain | settings)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


def add_tokens(folder, plain=(), special=()):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def build_tuned_llama_2(folder, style):
    """With two added tokens, and one of the ways in which `tokenizer.json` puts a space before a text."""
    import transformers

    build_llama_2(folder, vocab_size=320)
    content = json.loads(transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    content["pre_tokenizer"]["prepend_scheme"] = style
    if style == "normalizer":
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        content |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    add_tokens(folder, ["zyx"], ["<|turn|>"])
    return folder


def build_parrot(folder, script, template=TEMPLATE, special=()):
    """A model that says these tokens in order and then ends, whatever it is asked."""
    from safetensors.numpy import load_file, save_file

    build_hf_model(folder, vocab_size=320, initializer_range=1e-4)
    tokenizer = add_tokens(folder, [piece for piece in script if piece not in special], special)
    said, weights = [*map(tokenizer.token_to_id, script), 1], load_file(folder / "model.safetensors")
    states = np.zeros(320, int)  # how much of the script a token stands at the end of
    states[said[:-1]] = range(1, len(said))
    weights["model.embed_tokens.weight"] = np.eye(72, dtype=np.float32)[states]
    weights["lm_head.weight"] = np.zeros((320, 72), np.float32)
    weights["lm_head.weight"][said, range(len(said))] = 10
    save_file(weights, folder / "model.safetensors")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def with_template(folder, source, template):
    shutil.copytree(source, folder / "m")
    (folder / "m" / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder / "m"


def edit_json(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def without_checksum(content):
    """A `.bin` as the first release wrote it, in which damage shows only when the model runs."""
    key = re.search(rb'"checksum_from": \d+,', content)[0]
    return content.replace(key, b" " * len(key), 1)


def edit_gguf(source, output, keys=(), tensors=lambda tensors: tensors, **options):
    """Copy a file with the `gguf` package. A key set to None is left out; a tensor is (data, type)."""
    import gguf

    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    values |= dict(keys)
    writer = gguf.GGUFWriter(output, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors(
        {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    ).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def reference_logits(folder, tokens):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def mean_kl(reference, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(axis=1, keepdims=True)
        return x - np.log(np.exp(x).sum(axis=1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def random_tokens(count, vocab_size=256, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def load_with_pages(source, pages, **options):
    import llamapy
    from llamapy.backends.kv_memory import page_bytes

    layers = llamapy.load(source, **options).engine.cache.layers
    return llamapy.load(source, cache_memory=pages * page_bytes(layers), **options)


def check_pages(model):
    """Every page is held, idle or free, and the counts are right."""
    cache = model.engine.cache
    for group in cache.groups:
        held = Counter(page for sequence in cache.sequences for page in sequence.tables[group.number].held)
        assert group.ref_counts == [held[page] for page in range(len(group.ref_counts))]
        assert sorted([*held, *group.idle, *group.free]) == list(range(len(group.ref_counts)))
        assert len(group.ref_counts) <= group.limit
        assert all(map(group.index.length, group.idle))
        assert not any(map(group.index.length, group.free))


def record_steps(model):
    """A list that gets the lengths of each step's chunks."""
    steps, forward = [], model.engine.runner.forward

    def recording(chunks):
        steps.append([chunk.stop - chunk.start for chunk in chunks])
        return forward(chunks)

    model.engine.runner.forward = recording
    return steps


def in_pieces(model, tokens, sizes, neighbour=()):
    """Logits from steps of the given sizes, each shared with a token of another sequence."""
    rows, neighbour = [], enumerate(neighbour)
    model.cache.clear()
    while len(rows) < len(tokens):
        positions = range(len(rows), len(tokens))[: next(sizes)]
        other = [(token, position, 2, False) for position, token in itertools.islice(neighbour, 1)]
        rows += list(model.cache.decode(other + [(tokens[p], p, 1, True) for p in positions]))
    return np.array(rows)


def random_blocks(name, rows, columns, size=1.0):
    """GGUF rows of random codes, with scales that keep the weights within about `size`."""
    import gguf

    from llamapy.quant.formats import FORMATS

    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name.upper()]
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng([rows, columns])
    stored = rng.integers(256, size=(rows, columns // per_block * block_bytes), dtype=np.uint8)
    blocks = stored.view(format.row)
    if name == "mxfp4":
        blocks["exponent"] = rng.integers(120, 125, blocks["exponent"].shape) + round(np.log2(size))
    elif name == "nvfp4":
        blocks["factors"] &= 0x9F9F9F9F if size == 1 else 0x03030303
    else:
        set_scales(stored, format, lambda shape: 1)
        largest = abs(gguf.dequantize(stored, kind)).max()
        set_scales(stored, format, lambda shape: rng.uniform(-size, size, shape) / largest)
    return stored


def set_scales(stored, format, values):
    """The f16 scale and minimum of each block become `values(shape)`."""
    blocks = stored.view(format.row)
    shape = *blocks.shape, 1
    for field in sorted({"scale", "minimum"} & set(format.row.names)):
        blocks[field] = np.asarray(values(shape), np.float16).view(np.uint16)
    if format.name == "iq1_m":  # its scale is the top nibbles of four halves
        bits = np.asarray(values(shape), np.float16).view(np.uint16)
        halves = blocks["factors"].copy().view(np.uint16) & 0xFFF
        blocks["factors"] = (halves | (bits >> np.uint16([0, 4, 8, 12])) << 12).view(np.uint32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def random_matrix(format, rows, columns):
    """With the values that the `gguf` package reads from the same bytes."""
    import gguf

    from llamapy.convert.dtypes import encode
    from llamapy.quant.recipes import DTYPES, MIXES
    from llamapy.quant.tiles import Matrix, tile

    if format.name in DTYPES and format.name not in MIXES:
        stored = encode(normal(rows, columns, seed=1), format)
    else:
        stored = random_blocks(format.name, rows, columns)
    values = gguf.dequantize(stored, gguf.GGMLQuantizationType[format.name.upper()])[:, :columns]
    return Matrix(format, (rows, columns), tile(format, stored)), values


def mixed_steps(model, prompt=3):
    """The logits of a few steps: a prompt, a fork of it that decodes beside another prompt, and an edit."""
    tokens, cache = random_tokens(prompt + 3), model.cache
    logits = [cache.decode([(token, i, 0, i == prompt - 1) for i, token in enumerate(tokens[:prompt])])]
    cache.copy(0, 1)
    logits += [cache.decode([(tokens[-1], prompt, 1, True), (7, 0, 2, False), (8, 1, 2, True)])]
    cache.remove(0, 1, 2)
    cache.shift(0, -1, 2)
    logits += [cache.decode([(tokens[-2], prompt - 1, 0, True)])]
    return np.concatenate(logits)


def tokenizer_bin(pieces=(" ", "a", "b", " a", "ab"), scores=None):
    spellings = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [0] * 259 + list(scores or range(0, -len(pieces), -1))
    records = [
        struct.pack("<fI", s, len(p.encode())) + p.encode() for s, p in zip(scores, spellings, strict=True)
    ]
    return struct.pack("<I", max(len(p.encode()) for p in spellings)) + b"".join(records)


def build_llama2c_model(path, version=0, tied=True, group=64):
    """Every version holds the same weights: whole numbers times a scale for each group."""
    dim, hidden, layers, heads, kv_heads, vocab, seq_len = 64, 44, 2, 8, 4, 264, 64
    rng = np.random.default_rng(0)

    def norms(count):
        return rng.uniform(0.5, 1.5, count * dim).astype("<f4").tobytes()

    def matrices(count, size):
        stored = b""
        for _ in range(count):
            codes = rng.integers(-127, 128, (size // group, group), np.int8)
            scales = rng.uniform(0.001, 0.004, (size // group, 1)).astype("<f4")
            stored += codes.tobytes() + scales.tobytes() if version == 2 else (codes * scales).tobytes()
        return stored

    attention_norms, ffn_norms, final_norm = norms(layers), norms(layers), norms(1)
    embedding = matrices(1, vocab * dim)
    attention = b"".join(matrices(layers, rows * dim) for rows in (dim, dim // 2, dim // 2, dim))
    ffn = matrices(3 * layers, hidden * dim)
    classifier = b"" if tied else matrices(1, vocab * dim)
    if version == 0:
        header = struct.pack("<7i", dim, hidden, layers, heads, kv_heads, vocab if tied else -vocab, seq_len)
        rope = bytes(4 * seq_len * dim // heads)
        body = embedding + attention_norms + attention + ffn_norms + ffn + final_norm + rope
    else:
        sizes = dim, hidden, layers, heads, kv_heads, vocab, seq_len
        header = struct.pack("<Ii7iBi", 0x616B3432, version, *sizes, tied, group * (version == 2)).ljust(
            256, b"\0"
        )
        body = attention_norms + ffn_norms + final_norm + embedding + attention + ffn
    path.write_bytes(header + body + classifier)
    path.with_name("tokenizer.bin").write_bytes(tokenizer_bin())
    return path
