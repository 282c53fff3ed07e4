"""Tool calls: how a model writes them, holding it to that, and reading them out of its text."""
