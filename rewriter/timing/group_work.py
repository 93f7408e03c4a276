"""What one person's groups cost the proxy, which decodes and noises each group that passes the HAVING.

It does so whether or not the group is then shown. One person can be the k-th of every group that they are
in, and so bring all of those groups in, with the entries of the other k - 1.
"""

from pgveil.model.release import Mode, ReleaseSpec, Thresholded, Totals

# Generous for a current processor, like those of `row_cost`.
_SAMPLE_SECONDS, _ENTRY_SECONDS = 20e-6, 5e-6


def proxy_seconds(spec: ReleaseSpec, groups: float, rows: float, key_seconds: float) -> float:
    """For someone who has `rows` rows in `groups` groups. `key_seconds` is for sorting one group's key."""
    totalled = sum(len(each.contributions) for each in spec.measures if isinstance(each, Totals | Mode))
    # The other measures keep values, and so can have an entry for each row.
    keeping = sum(not isinstance(each, Totals | Mode) for each in spec.measures)
    decoding = (groups * totalled + rows * keeping) * _ENTRY_SECONDS
    if not isinstance(spec.selection, Thresholded):
        return decoding
    samples = 1 + 2 * totalled  # The group's weight, and each total with its excess.
    return groups * (samples * _SAMPLE_SECONDS + key_seconds) + spec.selection.min_group_size * decoding
