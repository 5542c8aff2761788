"""One file for each kind of job. The handler that submits a kind imports it, which registers it."""
