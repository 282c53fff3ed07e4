"""Choosing the next token. `draw` defines that, and `sampler` first applies a request's `options` and its
JSON `schema` to the logits."""
