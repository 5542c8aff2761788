"""What the whole server uses: settings, limits, logs, metrics, memory accounting and threads."""
