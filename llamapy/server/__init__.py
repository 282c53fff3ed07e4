"""OpenAI's HTTP API over one `Model`. It needs the `[serve]` extra."""
