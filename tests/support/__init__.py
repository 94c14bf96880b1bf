"""Fixtures and tools that the tests of several components share."""
