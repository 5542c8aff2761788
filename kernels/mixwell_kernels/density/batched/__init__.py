"""The batched path: one pass over a model's rows gives the gradients of all chains."""
