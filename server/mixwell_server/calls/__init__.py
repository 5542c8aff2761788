"""What a call needs besides its handler: admission, transactions, request ids and upkeep."""
