"""The mechanisms, which see exact values. Only here is noise drawn."""
