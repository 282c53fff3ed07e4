"""A model and a trace, laid out for people to look at."""
