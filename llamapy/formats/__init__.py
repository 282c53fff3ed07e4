"""Model files. Each reader gives a `Checkpoint`, with one set of names and one RoPE pairing, and each
writer takes one."""
