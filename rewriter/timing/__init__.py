"""Estimates of the time that one person can cause or save, from the plan and from public sizes."""
