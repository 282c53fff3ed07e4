"""Cheap guesses at a sequence's next tokens, each with its chance of being accepted. They come from the
text so far (`lookup`), from common English (`phrases`), or from a small model (`draft_model`).
`drafter` takes the likeliest, token by token. A wrong guess costs time and nothing else."""
