"""SQL to a typed plan, and the plan to bounded SQL and outer SQL. No I/O, no randomness."""
