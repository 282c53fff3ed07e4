"""Everything that is decided about a model before its weights are read. `load` and `info` both use it."""

from typing import Any

from ..backends.cpu.machine import usable_memory
from ..backends.splitting import Placement
from ..chat.named_templates import template_text
from ..errors import Error
from ..formats.checkpoint import Checkpoint
from ..formats.hub.needs import Needs
from ..formats.locate import PathLike, open_checkpoint, open_draft
from ..progress import Progress
from ..quant.recipes import QUANTIZED_DTYPES
from .devices import DeviceChoice, divide_memory, host_share, open_device
from .resources import Footprint, at_context, choose_context, choose_threads

CACHE_TYPES = "auto", "q8_0"


class LoadPlan:
    """Each list has an entry for the model, and then one for its draft model, if it has one."""

    def __init__(
        self,
        sources: list[Checkpoint],
        device: DeviceChoice,
        threads: int | None = None,
        context: int | None = None,
        quantize: str | None = None,
        cache_memory: int | str | None = None,
        speculate: bool | None = None,
        cache_type: str = "auto",
    ) -> None:
        sources = [at_context(sources[0], context), *sources[1:]]
        self.models = [Footprint.of(source, quantize, cache_type) for source in sources]
        self.caches, gpu_layers = divide_memory(self.models, context, cache_memory, device)
        self.context = choose_context(context, sources[0].config.seq_len, self.caches[0])
        self.threads, self.gpu_layers = choose_threads(threads, self.models[0].weight_bytes), gpu_layers[0]
        self.placements = [
            Placement(device.host(self.threads), device.gpu, host_share(model, layers))
            for model, layers in zip(self.models, gpu_layers, strict=True)
        ]
        # Only the CPU's logits are the same in any batch. Elsewhere, drafts could change the text.
        self.speculate = (len(sources) > 1 or device.name == "cpu") if speculate is None else speculate


def plan_load(
    source: PathLike,
    tokenizer: PathLike | None,
    draft: PathLike | None,
    device: str,
    gpu_layers: int | None,
    progress: Progress,
    chat_template: str | None = None,
    lora: PathLike | None = None,
    **options: Any,  # the others of `LoadPlan`
) -> LoadPlan:
    if isinstance(options["quantize"], str):
        options["quantize"] = options["quantize"].lower()
    if options["quantize"] not in (None, *QUANTIZED_DTYPES):
        raise Error(f"quantize is {options['quantize']!r}, but must be one of {', '.join(QUANTIZED_DTYPES)}")
    if (cache_type := options["cache_type"]) not in CACHE_TYPES:
        raise Error(f"the cache type is {cache_type!r:.60}, but must be one of {', '.join(CACHE_TYPES)}")
    if cache_type != "auto" and device == "cuda" and gpu_layers != 0:
        raise Error(f"the GPU has no kernels for a {cache_type} cache; leave out --cache-type")
    if draft is not None and options["speculate"] not in (None, True):
        raise Error("a draft model is only used to speculate, which is turned off")
    template, chosen = chat_template and template_text(chat_template), open_device(device, gpu_layers)
    needs = Needs() if chosen.gpu else Needs(memory=usable_memory(), quantize=options["quantize"])
    sources = [open_checkpoint(source, tokenizer, progress, needs, lora).with_template(template)]
    if draft is not None:
        sources.append(open_draft(draft, tokenizer, sources[0], progress))
    return LoadPlan(sources, chosen, **options)
