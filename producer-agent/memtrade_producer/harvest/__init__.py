"""Takes idle memory from the services that the owner names."""
