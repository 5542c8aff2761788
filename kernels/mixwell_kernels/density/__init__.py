"""A model's log density and gradient, compiled for a device."""
