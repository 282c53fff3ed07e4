"""Messages in, replies out. `template` turns messages into tokens, `conversation` fits them into the
context, and `tools` reads and constrains tool calls."""
