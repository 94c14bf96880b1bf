"""The agent as a system service: its files, joining a market, and systemd."""
