"""From tensors to scalar expressions over loop variables."""
