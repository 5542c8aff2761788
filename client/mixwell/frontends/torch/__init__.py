"""The torch front end: runs a function once, eagerly, and records what depends on its parameters."""
