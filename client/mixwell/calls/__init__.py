"""One module for each service: its calls, and the objects that they return."""
