"""Models on the Hugging Face hub. `ids` says which files an id means, `checks` whether they would run,
`download` fetches them, and `cache` finds those that are here."""
