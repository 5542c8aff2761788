"""A model's log density and gradient. A `Target` is compiled into a `Density`, on one of two paths."""
