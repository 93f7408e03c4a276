"""What the steward sees: alerts, web pages and reports."""
