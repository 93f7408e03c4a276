"""The command line and the demo: wiring only."""
