"""How much of what a producer can lend is safe to sell."""
