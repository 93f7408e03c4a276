"""The policy as a file."""
