"""All that an analyst sees of a query, and what the ledger has on it."""

from typing import NamedTuple

import psycopg

_CHARGES = """SELECT rho, delta > 0, epsilon, kind, tables, mechanisms FROM pgveil.ledger
              WHERE analyst = %s AND id > %s"""


class Reply(NamedTuple):
    error: tuple[str, str] | None  # The SQLSTATE and the message.
    columns: list
    rows: list  # As bytes.
    notices: list[str]
    charges: list


def ask(clinic, queries, **settings):
    """Each query with its reply. Notices count down the budget, so compare only equal sequences."""
    analyst = clinic.connect(**settings)
    try:
        for query in queries:
            reply = _reply(clinic, analyst, query)
            yield query, reply
            if reply.error and reply.charges:  # After a failure on the source, the analyst may be held.
                analyst.close()
                analyst = clinic.connect(**settings)
    finally:
        analyst.close()


def _reply(clinic, analyst, query):
    analyst.execute(f"SET TimeZone = '{query.zone}'; SET pgveil.mechanism = {query.mechanism}")
    analyst.notices.clear()
    (last_charge,) = clinic.steward.execute("SELECT coalesce(max(id), 0) FROM pgveil.ledger").fetchone()
    error, columns, rows = None, [], []
    try:
        cursor = analyst.execute(query.sql)
    except psycopg.Error as failure:
        error = failure.sqlstate, str(failure)
    else:
        result, columns = cursor.pgresult, [tuple(column) for column in cursor.description]
        rows = [[result.get_value(row, at) for at in range(result.nfields)] for row in range(result.ntuples)]
    charges = clinic.steward.execute(_CHARGES, [analyst.info.user, last_charge]).fetchall()
    return Reply(error, columns, rows, [*analyst.notices], charges)
