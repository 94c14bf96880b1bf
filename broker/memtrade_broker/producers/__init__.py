"""The machines that lend memory."""
