"""Cutting a query into inputs and the outer query that reads them."""
