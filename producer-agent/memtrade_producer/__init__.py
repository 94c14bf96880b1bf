"""The producer agent: works out what this machine can lend, and has slabd serve it."""
