"""The reproducibility artifact of "Syntax-Diversified Unlearning"."""
