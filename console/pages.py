"""The console's addresses. Each reads the books in a read-only transaction of its own."""

import logging
import threading
from datetime import date, timedelta
from functools import partial
from itertools import chain

import psycopg
from cachetools import TTLCache
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from pgveil.console import audit, budgets, html, loss, metrics, policy, records, spending
from pgveil.console.blocks import Section, table
from pgveil.console.books import Books, Period, open_books
from pgveil.console.gate import Gate

log = logging.getLogger(__name__)

_PAGE_ROWS = 50
_SEARCH_FIELDS = ("q", "analyst", "from", "to")
_SPANS = {"1": "Today", "7": "7 days", "30": "30 days", "365": "A year", "all": "All"}


def application(dsn: str, token: str, port: int) -> Starlette:
    pages = _Pages(dsn)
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
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._health: TTLCache[None, bool] = TTLCache(1, ttl=1)
        self._checking_health = threading.Lock()

    def overview(self, request: Request) -> Response:
        if (days := request.query_params.get("days", "30")) not in _SPANS:
            raise HTTPException(400, f"days must be one of {', '.join(_SPANS)}.")
        with open_books(self._dsn) as books:
            cap = books.settings
            first = None if days == "all" else cap.now.date() - timedelta(days=int(days) - 1)
            return _page(
                books,
                "overview",
                "Overview",
                budgets.sections(books),
                spans=_SPANS,
                days=days,
                spending=spending.sections(books, Period.of_days(first, None)),
                loss=[
                    loss.heat_map(books, cap.rho_spent, cap.delta_spent),
                    loss.household(books, cap.rho_spent, cap.delta_spent),
                ],
            )

    def policy(self, _: Request) -> Response:
        with open_books(self._dsn) as books:
            return _page(
                books, "page", "Policy", [*policy.sections(books), audit.publications(books, Period())]
            )

    def alerts(self, _: Request) -> Response:
        with open_books(self._dsn) as books:
            return _page(books, "page", "Alerts", [audit.alerts(books, Period())])

    def check(self, _: Request) -> Response:
        with open_books(self._dsn) as books:
            return _page(books, "page", "Ledger", [audit.ledger_check(books.verify())])

    def search(self, record: records.Record, request: Request) -> Response:
        search, title = _search(request), record.name.title()
        with open_books(self._dsn) as books:
            page = records.find(books, record, search, _PAGE_ROWS)
            found = table(record.columns, list(map(record.cells, page.rows)), "Nothing was found.")
            asked = {key: value for key in _SEARCH_FIELDS if (value := request.query_params.get(key))}
            return _page(
                books, "search", title, [], found=found, page=page, asked=asked, analysts=books.budgets
            )

    def export(self, record: records.Record, request: Request) -> Response:
        rest = records.export(self._dsn, record, _search(request))
        headers = {"Content-Disposition": f'attachment; filename="pgveil-{record.name}.csv"'}
        # The first part is read here, while a failure can still be answered as one.
        return StreamingResponse(chain([next(rest)], rest), media_type="text/csv", headers=headers)

    def metrics(self, _: Request) -> Response:
        with open_books(self._dsn) as books:
            return Response(metrics.render(books), media_type=CONTENT_TYPE_LATEST)

    def health(self, _: Request) -> Response:
        """Anyone may ask, so the database is asked at most once a second."""
        with self._checking_health:
            if (is_up := self._health.get(None)) is None:
                is_up = self._health[None] = self._is_up()
        return PlainTextResponse("up\n") if is_up else PlainTextResponse("down\n", 503)

    def _is_up(self) -> bool:
        try:
            with open_books(self._dsn) as books:
                return bool(books.settings)
        except psycopg.Error:
            return False


def _page(books: Books, template: str, title: str, sections: list[Section], **values: object) -> Response:
    common = {"database": books.settings.database, "alerts": books.active_alerts, "kinds": audit.ALERT_KINDS}
    return HTMLResponse(html.render(template, title=title, sections=sections, **common, **values))


def _search(request: Request) -> records.Search:
    given = request.query_params
    text, analyst = given.get("q", "").strip(), given.get("analyst", "")
    try:
        first, last = (date.fromisoformat(given[end]) if given.get(end) else None for end in ("from", "to"))
        before = int(given.get("before") or records.Search().before)
    except ValueError:
        raise HTTPException(400, "Dates are written as 2030-12-31, and before is a number.") from None
    if "\0" in text + analyst:
        raise HTTPException(400, "A search cannot hold a NUL character.")
    return records.Search(text, analyst, first, last, before)


def _trouble(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return HTMLResponse(html.render("trouble", message=error.detail), error.status_code, error.headers)
    log.warning("the console cannot read the database: %s", " ".join(str(error).split()))
    return HTMLResponse(html.render("trouble", message="The database cannot be read. The log says why."), 503)
