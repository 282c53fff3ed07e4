"""Back ends run a recorded graph. They know nothing of LLaMA or of files."""
