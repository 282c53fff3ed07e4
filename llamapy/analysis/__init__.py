"""Looking inside a model (`tracing`, `views`), and scoring a text with it (`scoring`, `perplexity`)."""
