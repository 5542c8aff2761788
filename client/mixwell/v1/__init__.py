"""Protobuf stubs, written by `make stubs`."""
