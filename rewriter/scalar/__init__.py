"""Typed expressions that cannot fail, and the allow-list that they come from."""
