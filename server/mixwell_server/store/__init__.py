"""The state folder: an SQLite index, and one safetensors file for each part of each resource."""

from mixwell_server.store.folder import Change, DiskError, Store
from mixwell_server.store.index import RequestRow, ResourceRow

__all__ = ["Change", "DiskError", "RequestRow", "ResourceRow", "Store"]
