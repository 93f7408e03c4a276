"""The one way from the plan of a release to the plan that the source runs."""

from collections.abc import Mapping

from pgveil.model.policy import Name, Table
from pgveil.rewriter.plan import Release, Values
from pgveil.rewriter.safety.citext import limit_citext
from pgveil.rewriter.safety.gathered import cap_gathered
from pgveil.rewriter.safety.prune import prune_columns
from pgveil.rewriter.safety.ties import settle_ties
from pgveil.rewriter.safety.up_front import compute_up_front
from pgveil.rewriter.safety.virtual import compute_virtual_columns
from pgveil.rewriter.safety.widths import limit_widths
from pgveil.rewriter.safety.zones import compare_as_instants


def harden(release: Release, values: Values, tables: Mapping[Name, Table], zone: str) -> Release:
    """Requires: every row has one owner, and no step mixes the rows of several.

    Ensures: each person's rows are the same, byte for byte, under every plan and physical order; none is too
    wide for PostgreSQL; and no private row decides whether a public subquery is computed.
    """
    release = prune_columns(release)
    release = compute_virtual_columns(release, tables)
    release = compare_as_instants(release, zone)
    release = limit_citext(release, tables)
    release = settle_ties(release, values)
    release = cap_gathered(release)
    release = limit_widths(release, values)
    return compute_up_front(release, tables)
