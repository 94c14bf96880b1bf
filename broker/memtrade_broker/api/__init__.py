"""What every route shares: callers, transactions, pages, errors and long polls."""
