"""The only code that runs a model. It computes each distinct prefix of a batch once."""
