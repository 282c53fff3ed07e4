"""Tool calls. `offer` is what the caller gives, `syntax` and `notations` how a model writes a call, which
`learning` finds out from its template, and `dialect` makes up for what a template leaves out."""
