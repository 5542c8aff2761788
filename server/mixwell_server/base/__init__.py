"""What the whole server uses: settings, limits, logs, metrics, memory accounting, threads and time slices."""
