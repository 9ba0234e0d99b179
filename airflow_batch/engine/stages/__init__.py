"""The kinds of stage outside a loop. Each implements the interface in `base`."""
