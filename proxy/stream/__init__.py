"""Public rows, on their way from the source to the client."""
