"""The Mixwell server. Run it with `mixwell serve`."""
