"""The rows below a release, and the proof that each has one owner."""
