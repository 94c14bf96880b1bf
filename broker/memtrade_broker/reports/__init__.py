"""What the console shows and finance asks for: histories, statements and the fleet."""
