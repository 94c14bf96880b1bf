"""Money: what delivery costs, and the double-entry books that record it."""
