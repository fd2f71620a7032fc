"""What changes a model or its forget set."""
