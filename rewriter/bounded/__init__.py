"""A release's specification, and the SQL that bounds each person's part in it."""
