"""k-anonymous copies of a table: specification, search and verification."""
