"""Statistics, the verdict and tables."""
