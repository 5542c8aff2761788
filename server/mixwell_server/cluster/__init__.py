"""Work on a Ray cluster. Only `ray_pool` imports Ray, and only `--ray` imports that.

A unit is a function of its arguments alone, run as a Ray task that asks for one GPU. Tasks, unlike actors,
leave placement and retries to Ray. Only the server writes state.
"""
