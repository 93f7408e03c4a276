"""SQL as text and as syntax trees, before any name is resolved."""
