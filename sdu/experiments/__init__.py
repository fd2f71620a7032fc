"""Profiles, and the pipelines that they configure."""
