"""What faces an analyst's client: logging in, and the session."""
