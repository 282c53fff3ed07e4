"""Pages of a q8_0 cache, as Python reads and writes them. `kernels/pages.py` explains the layout."""

import numpy as np

from ...kv_cache import PAGE
from ...quant.formats import BLOCK, padded, padded_floats
from ...quant.reference import cache_codes, cache_values
from .kv_memory import CpuKVMemory


class QuantizedKVMemory(CpuKVMemory):
    def read(self, number: int, place: int, slots: np.ndarray) -> None:
        keys, key_scales, values, value_scales = self._views(number)
        places, heads, size = place + np.arange(len(slots)), key_scales.shape[1:3], self._layer.head_size
        key_codes = (keys[places] ^ 128).view(np.int8).reshape(len(slots), *heads, -1, BLOCK)
        new_keys = cache_values(key_codes, key_scales[places]).reshape(len(slots), *heads, -1)
        new_values = cache_values(values[divmod(places, 4)], value_scales[places])
        slots[:, self._own_layers()] = np.stack([new_keys, new_values], axis=2)[..., :size]

    def write(self, number: int, place: int, slots: np.ndarray) -> None:
        keys, key_scales, values, value_scales = self._views(number)
        places, heads = place + np.arange(len(slots)), key_scales.shape[1:3]
        given = padded_floats(slots[:, self._own_layers()])
        key_codes, key_scales[places] = cache_codes(given[:, :, 0].reshape(len(slots), *heads, -1, BLOCK))
        keys[places] = key_codes.view(np.uint8).reshape(len(slots), *keys.shape[1:]) ^ 128
        values[divmod(places, 4)], value_scales[places] = cache_codes(given[:, :, 1])

    def _views(self, number: int) -> tuple[np.ndarray, ...]:
        """Each begins with the place in the page, which for values is (place // 4, place % 4). Then come
        the layer and the KV head."""
        size = padded(self._layer.head_size)
        block = [("codes", np.uint8, (8, PAGE, 4)), ("scales", np.float16, (PAGE, 1))]
        rest = [("values", np.int8, (PAGE // 4, size, 4)), ("scales", np.float16, (PAGE, 1))]
        heads = self.page(number).view(np.dtype([("keys", block, (size // BLOCK,)), *rest]))[..., 0]
        return (
            np.moveaxis(heads["keys"]["codes"], 4, 0),
            np.moveaxis(heads["keys"]["scales"], 3, 0),
            np.moveaxis(heads["values"], (2, 4), (0, 1)),
            np.moveaxis(heads["scales"], 2, 0),
        )
