"""Hugging Face folders: `config.json`, weights and a tokenizer."""
