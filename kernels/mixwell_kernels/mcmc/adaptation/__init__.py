"""Warm-up: strategies that tune a sampler."""
