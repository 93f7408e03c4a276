"""Measurements that have been paid for, and the answers that follow from them. It is all post-processing."""
