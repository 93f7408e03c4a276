"""The console's addresses. Each reads the ledger in a read-only transaction of its own."""

import logging
from datetime import date, timedelta
from functools import partial
from itertools import chain

import psycopg
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from pgveil.console import audit, budgets, html, loss, metrics, policy, records, spending
from pgveil.console.blocks import Section, table
from pgveil.console.gate import Gate
from pgveil.console.health import Health
from pgveil.console.snapshot import Period, Snapshot, open_snapshot
from pgveil.model.status import StatusBoard

log = logging.getLogger(__name__)

_PAGE_ROWS = 50
_SEARCH_FIELDS = ("q", "analyst", "from", "to")
_SPANS = {"1": "Today", "7": "7 days", "30": "30 days", "365": "A year", "all": "All"}


def application(dsn: str, token: str, port: int, board: StatusBoard) -> Starlette:
    pages = _Pages(dsn, board)
    routes = [
        Route("/", pages.overview),
        Route("/policy", pages.policy),
        Route("/alerts", pages.alerts),
        Route("/ledger/check", pages.check),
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
        if (days := request.query_params.get("days", "30")) not in _SPANS:
            raise HTTPException(400, f"days must be one of {', '.join(_SPANS)}.")
        with open_snapshot(self._dsn) as snapshot:
            cap = snapshot.settings
            first = None if days == "all" else cap.now.date() - timedelta(days=int(days) - 1)
            return _page(
                snapshot,
                "overview",
                "Overview",
                budgets.sections(snapshot),
                spans=_SPANS,
                days=days,
                spending=spending.sections(snapshot, Period.of_days(first, None)),
                loss=[
                    loss.heat_map(snapshot, cap.rho_spent, cap.delta_spent),
                    loss.household(snapshot, cap.rho_spent, cap.delta_spent),
                ],
            )

    def policy(self, _: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            return _page(
                snapshot,
                "page",
                "Policy",
                [*policy.sections(snapshot), audit.publications(snapshot, Period())],
            )

    def alerts(self, _: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "page", "Alerts", [audit.alerts(snapshot, Period())])

    def check(self, _: Request) -> Response:
        with open_snapshot(self._dsn) as snapshot:
            return _page(snapshot, "page", "Ledger", [audit.ledger_check(snapshot.verify())])

    def search(self, record: records.Record, request: Request) -> Response:
        search, title = _search(request), record.name.title()
        with open_snapshot(self._dsn) as snapshot:
            page = records.find(snapshot, record, search, _PAGE_ROWS)
            found = table(record.columns, list(map(record.cells, page.rows)), "Nothing was found.")
            asked = {key: value for key in _SEARCH_FIELDS if (value := request.query_params.get(key))}
            return _page(
                snapshot, "search", title, [], found=found, page=page, asked=asked, analysts=snapshot.budgets
            )

    def export(self, record: records.Record, request: Request) -> Response:
        rest = records.export(self._dsn, record, _search(request))
        headers = {"Content-Disposition": f'attachment; filename="pgveil-{record.name}.csv"'}
        # The first part is read here, while a failure can still be answered as one.
        return StreamingResponse(chain([next(rest)], rest), media_type="text/csv", headers=headers)

    def metrics(self, _: Request) -> Response:
        return Response(metrics.render(self._dsn, self._board, self._health), media_type=metrics.MEDIA_TYPE)

    def health(self, _: Request) -> Response:
        return PlainTextResponse("up\n") if self._health.is_up() else PlainTextResponse("down\n", 503)


def _page(
    snapshot: Snapshot, template: str, title: str, sections: list[Section], **values: object
) -> Response:
    common = {
        "database": snapshot.settings.database,
        "alerts": snapshot.active_alerts,
        "kinds": audit.ALERT_KINDS,
    }
    return HTMLResponse(html.render(template, title=title, sections=sections, **common, **values))


def _search(request: Request) -> records.RecordSearch:
    given = request.query_params
    text, analyst = given.get("q", "").strip(), given.get("analyst", "")
    try:
        first, last = (date.fromisoformat(given[end]) if given.get(end) else None for end in ("from", "to"))
        before = int(given.get("before") or records.RecordSearch().before)
    except ValueError:
        raise HTTPException(400, "Dates are written as 2030-12-31, and before is a number.") from None
    if "\0" in text + analyst:
        raise HTTPException(400, "A search cannot hold a NUL character.")
    return records.RecordSearch(text, analyst, first, last, before)


def _trouble(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return HTMLResponse(html.render("trouble", message=error.detail), error.status_code, error.headers)
    log.warning("the console cannot read the database: %s", " ".join(str(error).split()))
    return HTMLResponse(html.render("trouble", message="The database cannot be read. The log says why."), 503)
