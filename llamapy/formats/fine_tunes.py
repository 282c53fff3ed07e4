"""A model that is put together from several places: a base, its adapters, and a tokenizer's folder."""

from dataclasses import replace
from pathlib import Path

from .checkpoint import Checkpoint, valid_ids
from .diagnose import about, read_json
from .hf.reader import chat_template, listed_ends
from .hf.tokenizer import read_tokenizer
from .lora.merging import Adapter
from .tokenizer_files import tokenizer_in


def fine_tuned(base: Checkpoint, adapters: list[Adapter], given: Path | None) -> Checkpoint:
    """`given` is the user's tokenizer, as a file or a folder. The last adapter's comes next."""
    config, tensors, metadata = base.config, base.tensors, dict(base.metadata)
    folders = [adapter.folder for adapter in adapters]
    for adapter in adapters:
        config, tensors = adapter.merged(config, tensors)
        generation = read_json(adapter.folder / "generation_config.json")
        own = {"chat_template": chat_template(adapter.folder), "generation_config": generation}
        metadata |= {key: value for key, value in own.items() if value}
        if isinstance(labels := metadata.get("general"), dict):  # the merged matrices have another type
            metadata["general"] = {key: value for key, value in labels.items() if key != "file_type"}
    if given and given.is_dir():
        metadata["chat_template"] = metadata.get("chat_template") or chat_template(given)
        folders, given = [*folders, given], None

    tokenizer = base.tokenizer
    home = folders[-1] if given else next(filter(tokenizer_in, reversed(folders)), None)
    with about(home or folders[-1]):
        if home:
            tokenizer = read_tokenizer(home, given, config.vocab_size)
            tokenizer.bos_id = base.tokenizer.bos_id if tokenizer.bos_id is None else tokenizer.bos_id
            tokenizer.eos_id = base.tokenizer.eos_id if tokenizer.eos_id is None else tokenizer.eos_id
        ends = [*base.stop_ids, tokenizer.eos_id, *(token for x in folders for token in listed_ends(x))]
        return replace(
            base,
            kind=base.kind + " with a LoRA adapter" * bool(adapters),
            files=base.files + [adapter.file for adapter in adapters],
            config=config,
            tensors=tensors,
            tokenizer=tokenizer,
            stop_ids=valid_ids(ends, tokenizer),
            metadata=metadata,
        )
