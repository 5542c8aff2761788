"""What a call needs besides its handler: admission, transactions and request ids."""
