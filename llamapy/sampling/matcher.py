"""Compiling a grammar with llguidance. This module is quick to import, so that `isolation.py` can try it."""

from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# An object's optional properties take four items each, and the defaults allow about 500.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=2_000_000, verbose_errors=False)


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> Any:
    return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)


def try_compiling(grammar: str) -> None:
    """Only to see what it costs, which hardly depends on the vocabulary."""
    new_matcher(LLTokenizer("byte"), grammar)
