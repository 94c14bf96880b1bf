"""The demo: a local market, one consumer, and a check of everything that it claims."""
