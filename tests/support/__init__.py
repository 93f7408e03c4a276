"""Servers, data and helpers that the tests share."""
