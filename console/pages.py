"""The console's addresses. Each reads the ledger in a read-only transaction of its own."""

import itertools
import logging
import re
from datetime import date, timedelta
from functools import partial

import psycopg
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from pgveil.console import (
    audit,
    bought,
    budgets,
    chain,
    html,
    loss,
    metrics,
    policy,
    publications,
    records,
    spending,
)
from pgveil.console.blocks import Section, table
from pgveil.console.gate import Gate
from pgveil.console.health import Health
from pgveil.console.snapshot import Period, Snapshot, check_ledger, open_snapshot
from pgveil.model.status import StatusBoard

log = logging.getLogger(__name__)

_PAGE_ROWS = 50
_SEARCH_FIELDS = ("q", "who", "table", "kind", "from", "to")
_ROW_NUMBER = re.compile(r"[0-9]{1,18}")
_SPANS = {"1": "Today", "7": "7 days", "30": "30 days", "365": "A year", "all": "All"}


def application(dsn: str, token: str, port: int, board: StatusBoard) -> Starlette:
    pages = _Pages(dsn, board)
    routes = [
        Route("/", pages.overview),
        Route("/costs", pages.costs),
        Route("/policy", pages.policy),
        Route("/alerts", pages.alerts),
        Route("/ledger/check", pages.check),
        Route("/ledger/find", pages.find),
        Route("/ledger/{number}", pages.row),
        Route("/metrics", pages.metrics),
        Route("/health", pages.health),
    ]
    for record in (records.LEDGER, records.EVENTS):
        routes.append(Route(f"/{record.name}", partial(pages.search, record)))
        routes.append(Route(f"/{record.name}.csv", partial(pages.export, record)))
    return Starlette(
        routes=routes,
        middleware=[Middleware(Gate, token, port)],
        exception_handlers={HTTPException: _trouble, psycopg.Error: _trouble},
    )


class _Pages:
    def __init__(self, dsn: str, board: StatusBoard) -> None:
        self._dsn, self._board, self._health = dsn, board, Health(dsn, board)

    def overview(self, request: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            cap, (days, period) = snapshot.settings, _span(request, snapshot)
            rho, delta = cap.lifetime_rho, cap.lifetime_delta
            return _page(
                snapshot,
                "overview",
                "Overview",
                budgets.sections(snapshot),
                spans=_SPANS,
                days=days,
                spending=spending.sections(snapshot, period),
                loss=[
                    loss.heat_map(snapshot, rho, delta),
                    loss.household(snapshot, rho, delta, max(cap.rho_limit, rho)),
                ],
            )

    def costs(self, request: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            days, period = _span(request, snapshot)
            return _page(
                snapshot, "costs", "Costs", bought.sections(snapshot, period), spans=_SPANS, days=days
            )

    def policy(self, _: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            return _page(
                snapshot,
                "page",
                "Policy",
                [*policy.sections(snapshot), publications.section(snapshot, Period())],
            )

    def alerts(self, _: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "page", "Alerts", [audit.alerts(snapshot, Period())])

    def check(self, _: Request) -> Response:
        check = check_ledger(self._dsn)
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "ledger", "Ledger", [chain.check_section(check)])

    def find(self, request: Request) -> Response:
        key = request.query_params.get("key", "").strip()
        if _ROW_NUMBER.fullmatch(number := key.removeprefix("#").replace(",", "")):
            return RedirectResponse(f"/ledger/{number}", 303)
        if not (digits := chain.as_hash(key)):
            raise HTTPException(400, "Give a row's number, or a hash: at least 20 of its 64 characters.")
        check = check_ledger(self._dsn)
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "ledger", "Ledger", [chain.hash_section(snapshot, digits, check)])

    def row(self, request: Request) -> Response:
        if not _ROW_NUMBER.fullmatch((given := request.path_params["number"]).removeprefix("-")):
            raise HTTPException(404)
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "ledger", "Ledger", chain.row_sections(snapshot, int(given)))

    def search(self, record: records.Record, request: Request) -> Response:
        search, given = _search(request), request.query_params
        before, after = (_row_number(given.get(side)) for side in ("before", "after"))
        with open_snapshot(self._dsn) as snapshot:
            page = records.find(snapshot, record, search, _PAGE_ROWS, before=before, after=after)
            empty = "There is nothing on this page." if page.matches else "Nothing was found."
            return _page(
                snapshot,
                "search",
                record.name.title(),
                [],
                record=record,
                page=page,
                found=table(record.columns, list(map(record.cells, page.rows)), empty),
                asked={key: value for key in _SEARCH_FIELDS if (value := given.get(key))}
                | ({"who": search.who} if search.who else {}),
                names=snapshot.names(),
            )

    def export(self, record: records.Record, request: Request) -> Response:
        rest = records.export(self._dsn, record, _search(request))
        headers = {"Content-Disposition": f'attachment; filename="pgveil-{record.name}.csv"'}
        # The first part is read here, while a failure can still be answered as one.
        return StreamingResponse(itertools.chain([next(rest)], rest), media_type="text/csv", headers=headers)

    def metrics(self, _: Request) -> Response:
        return Response(metrics.render(self._dsn, self._board, self._health), media_type=metrics.MEDIA_TYPE)

    def health(self, _: Request) -> Response:
        return PlainTextResponse("up\n") if self._health.is_up() else PlainTextResponse("down\n", 503)


def _page(
    snapshot: Snapshot, template: str, title: str, sections: list[Section], **values: object
) -> Response:
    common = {
        "has_links": True,
        "database": snapshot.database,
        "alerts": audit.headlines(snapshot),
    }
    return HTMLResponse(html.render(template, title=title, sections=sections, **common, **values))


def _span(request: Request, snapshot: Snapshot) -> tuple[str, Period]:
    if (days := request.query_params.get("days", "30")) not in _SPANS:
        raise HTTPException(400, f"days must be one of {', '.join(_SPANS)}.")
    first = None if days == "all" else snapshot.now.date() - timedelta(days=int(days) - 1)
    return days, Period.of_days(first, None)


def _search(request: Request) -> records.RecordSearch:
    given = request.query_params
    text, table_name, kind = (given.get(field, "").strip() for field in ("q", "table", "kind"))
    who = given.get("who") or given.get("analyst", "")
    try:
        first, last = (date.fromisoformat(given[end]) if given.get(end) else None for end in ("from", "to"))
    except ValueError:
        raise HTTPException(400, "Dates are written as 2030-12-31.") from None
    if first and last and first > last:
        raise HTTPException(400, "From is later than To.")
    if "\0" in text + who + table_name + kind:
        raise HTTPException(400, "A search cannot hold a NUL character.")
    return records.RecordSearch(text, who, table_name, kind, first, last)


def _row_number(given: str | None) -> int | None:
    if given and not _ROW_NUMBER.fullmatch(given):
        raise HTTPException(400, "before and after are the numbers of rows.")
    return int(given) if given else None


def _trouble(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return HTMLResponse(html.render("trouble", message=error.detail), error.status_code, error.headers)
    log.warning("the console cannot read the database: %s", " ".join(str(error).split()))
    message = "The database cannot be read. The log says why."
    return HTMLResponse(html.render("trouble", message=message, is_database=True), 503)
