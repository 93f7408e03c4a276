"""What lets releases share measurements: names for their parts, filters lifted into keys, and sieves."""
