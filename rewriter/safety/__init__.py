"""Passes over a release's finished plan, so that one person changes nothing but their own rows."""
