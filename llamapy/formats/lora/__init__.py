"""PEFT's LoRA adapters. `settings` reads `adapter_config.json`, `weights` sorts the adapter's tensors into
changes, `changes` computes them, and `merging` makes them to a base model."""
