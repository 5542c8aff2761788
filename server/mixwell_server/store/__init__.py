"""The state folder: an SQLite index, and one safetensors file for each part of each resource."""
