"""For families whose layers are of two kinds, such as sliding ones with a full one now and then."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error, whole_number
from ..model import Config, LayerConfig
from .llama import Family, Settings

MAX_LAYERS = 4096
PATTERN = "attention.sliding_window_pattern"  # in GGUF: a period, or for each layer whether it slides
SLIDING, FULL = "sliding_attention", "full_attention"


def every(period: int, layers: int) -> tuple[int, ...]:
    """The last layer of each period."""
    layers = whole_number("the number of layers", layers, 1, MAX_LAYERS)
    return tuple(range(whole_number("the layers' period", period, 1) - 1, layers, period))


@dataclass(frozen=True)
class WindowsConfig(Config):
    full_layers: tuple[int, ...] = ()  # these see the whole text, and the others only the window

    def slides(self, index: int) -> bool:
        return bool(self.sliding_window) and index not in self.full_layers


class MixedWindows(Family):
    period = MAX_LAYERS + 1  # of the full layers, where a file does not list them
    config_type: type[Any] = WindowsConfig
    gguf_defaults = {PATTERN: None}

    def layer_config(self, config: Any, index: int) -> LayerConfig:
        layer = super().layer_config(config, index)
        return layer if config.slides(index) else replace(layer, window=None)

    def read_hf(self, settings: Settings) -> Settings:
        if set(kinds := settings.get("layer_types") or []) - {SLIDING, FULL}:
            raise Error(f"layer_types other than {SLIDING} and {FULL} are not supported")
        pattern = [kind == SLIDING for kind in kinds] or settings.get("sliding_window_pattern")
        return self._windows(settings["sliding_window"], pattern, settings["num_hidden_layers"])

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        kinds = [SLIDING if config.slides(index) else FULL for index in range(config.n_layers)]
        return settings | {"sliding_window": config.sliding_window, "layer_types": kinds}

    def read_gguf(self, keys: Settings, tensors: Any) -> Settings:
        return self._windows(keys["attention.sliding_window"], keys[PATTERN], keys["block_count"])

    def write_gguf(self, config: Any) -> Settings:
        return {PATTERN: [config.slides(index) for index in range(config.n_layers)]}

    def gguf_period(self, config: WindowsConfig) -> Settings:
        """For an architecture of which llama.cpp takes only a period."""
        period = min(config.full_layers, default=config.n_layers) + 1
        if config.full_layers != every(period, config.n_layers):
            raise Error("sliding and full layers in no regular order")
        return {PATTERN: None if period == self.period else period}

    def _windows(self, window: int | None, pattern: Any, layers: int) -> Settings:
        pattern = pattern or self.period if window else 1  # without a window, every layer is full
        if not isinstance(pattern, list):
            return {"sliding_window": window, "full_layers": every(pattern, layers)}
        if len(pattern) != layers:
            raise Error(f"the kinds of {len(pattern)} layers are listed, but the model has {layers}")
        return {"sliding_window": window, "full_layers": tuple(i for i, x in enumerate(pattern) if not x)}
