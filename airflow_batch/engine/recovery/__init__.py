"""Decides what a redrive or a later run must do again, and what it can take over."""
