"""A real market under a seeded schedule of faults. docs/faults.md describes it."""
