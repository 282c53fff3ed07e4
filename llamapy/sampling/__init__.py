"""Choosing the next token. `draw` defines that, and `sampler` first applies a request's `options` and its
`constraint`, which holds the text to a `grammar`."""
