"""Authentication: TLS certificates and bearer tokens, and the owner that each names."""
