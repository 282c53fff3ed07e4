"""What `adapter_config.json` says."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import Error, whole_number
from ...system.isolation import Failed, call_isolated
from ..diagnose import about, check_settings, read_json

CONFIG = "adapter_config.json"
_REMEDY = "merge it with peft's merge_and_unload"

_READ = {"peft_type", "peft_version", "base_model_name_or_path", "revision", "init_lora_weights", "use_dora"}
_READ |= {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_parameters"}
_READ |= {"trainable_token_indices"}
# The adapter's tensors show what these chose.
_SHOWN = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_SHOWN |= {"bias", "task_type", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"}
# These matter only in training, or along with a setting that is refused.
_UNUSED = {"auto_mapping", "inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "eva_config"}
_UNUSED |= {"megatron_core", "qalora_group_size"}
# The other ways to start, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"


@dataclass(frozen=True)
class Settings:
    base: str | None  # a path or a hub id
    revision: str | None
    peft_version: tuple[int, ...]  # empty before 0.18
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    rslora: bool
    dora: bool
    target_parameters: list[str]
    token_ids: dict[str, list[int]]  # the rows that are trained whole, by the end of a module's name

    def scaling(self, modules: list[str]) -> list[tuple[int, float]]:
        """Each module's rank, and the factor on its B @ A."""
        ranks = _by_pattern(self.rank_pattern, self.rank, modules)
        alphas = _by_pattern(self.alpha_pattern, self.alpha, modules)
        return [
            (r, alpha / (math.sqrt(r) if self.rslora else r)) for r, alpha in zip(ranks, alphas, strict=True)
        ]

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters)


def read_settings(folder: Path) -> Settings:
    given = read_json(folder / CONFIG)
    with about(folder / CONFIG), check_settings(given):
        _check_supported(given)
        tokens = given.get("trainable_token_indices") or {}
        base, revision = given.get("base_model_name_or_path"), given.get("revision")
        return Settings(
            base=str(base) if base else None,
            revision=str(revision) if revision else None,
            peft_version=tuple(map(int, re.findall(r"\d+", str(given.get("peft_version")))[:3])),
            rank=_rank(given.get("r", 8)),
            alpha=_alpha(given.get("lora_alpha", 8)),
            rank_pattern={key: _rank(x) for key, x in (given.get("rank_pattern") or {}).items()},
            alpha_pattern={key: _alpha(x) for key, x in (given.get("alpha_pattern") or {}).items()},
            rslora=bool(given.get("use_rslora")),
            dora=bool(given.get("use_dora")),
            target_parameters=list(map(str, given.get("target_parameters") or [])),
            token_ids={
                module: [whole_number("a trainable token's id", token, 0) for token in ids]
                for module, ids in (tokens if isinstance(tokens, dict) else {"": tokens}).items()
            },
        )


def _check_supported(given: dict[str, Any]) -> None:
    if "peft_type" not in given:
        raise Error("the setting peft_type is missing; only adapters that peft has saved are supported")
    if given["peft_type"] != "LORA":
        raise Error(
            f"an adapter of the kind {given['peft_type']!r:.40} is not supported, only LORA; {_REMEDY}"
        )
    if (start := given.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise Error(
            f"init_lora_weights {start!r:.40} needs a changed base model, and is not supported; {_REMEDY}"
        )
    for key, value in given.items():
        if value and key not in _READ | _SHOWN | _UNUSED:
            raise Error(f"the setting {key!r:.40} is not supported; {_REMEDY}")


def _rank(value: Any) -> int:
    return whole_number("a rank", value, 1, 1 << 20)


def _alpha(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise Error(f"an alpha is {value!r:.40}, but must be a number")
    return float(value)


def _by_pattern[T](values: dict[str, T], default: T, modules: list[str]) -> list[T]:
    if not values:
        return [default] * len(modules)
    try:
        matches = call_isolated("formats.lora.patterns", "first_matches", list(values), modules)
    except Failed as error:
        raise Error(f"a rank_pattern or alpha_pattern in {CONFIG} cannot be matched: {error}") from None
    return [values.get(pattern, default) for pattern in matches]
