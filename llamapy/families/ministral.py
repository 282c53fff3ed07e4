"""Ministral: Mistral, with some layers that see the whole text."""

from .mistral import Mistral
from .patterns import PATTERN, MixedWindows


class Ministral(MixedWindows):
    name, extras = "ministral", "full layers beside the sliding ones"
    hf_class, hf_defaults = "MinistralForCausalLM", Mistral.hf_defaults
    gguf_mark = PATTERN  # llama.cpp has no such architecture. It runs the file as a LLaMA, with no window
