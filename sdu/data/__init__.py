"""Records, TOFU and the generated corpus."""
