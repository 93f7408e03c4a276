"""A release's specification, and the SQL that bounds each person's contribution in it."""
