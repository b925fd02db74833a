"""Plans: read or written by a model, run, saved and resumed."""
