"""SQL that runs inside PostgreSQL: migrations, the stage's schema and the demo's data."""
