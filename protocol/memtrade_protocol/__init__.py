"""What the broker, producers and consumers agree on: models, a client, units and settings."""
