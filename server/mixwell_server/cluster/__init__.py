"""Work on a Ray cluster. Only `ray_pool` imports Ray, and only `--ray` imports that."""
