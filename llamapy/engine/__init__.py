"""The generation loop. At each step of `loop`, `scheduler` picks the tokens, `speculation` adds drafts,
`runner` computes their logits, and each `request` takes a token. A `stream` is the caller's view of that."""
