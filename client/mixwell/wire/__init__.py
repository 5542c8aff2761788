"""The connection's plumbing: channels, retries, tensors on the wire, and handles to resources."""
