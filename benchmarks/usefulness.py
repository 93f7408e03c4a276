"""Score the answers that an analyst gets at default settings, on a made-up web shop.

A figure is good within 10% of the truth, and misleading if it is shown and off by more than half. A missing
row, a NULL and a refusal are neither. A statement scores its share of good figures.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import click
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

DATA, QUERIES = (Path(__file__).with_name(name) for name in ("web_shop.sql", "web_shop_queries.sql"))
GOOD, MISLEADING = 0.1, 0.5

Rows = Sequence[tuple[Any, ...]]


class Statement(NamedTuple):
    title: str
    keys: int  # How many of its first columns are keys. The rest are figures.
    sql: str


class Figure(NamedTuple):
    key: tuple[Any, ...]
    true: float
    shown: float | None

    def is_within(self, share: float) -> bool:
        return self.shown is not None and abs(self.shown - self.true) <= share * abs(self.true)

    @property
    def is_misleading(self) -> bool:
        return self.shown is not None and not self.is_within(MISLEADING)


def statements() -> list[Statement]:
    found = re.findall(r"^-- (.+): (\d+)\n([^;]+);", QUERIES.read_text(), re.MULTILINE)
    return [Statement(title, int(keys), sql) for title, keys, sql in found]


def figures(truth: Rows, answer: Rows, keys: int) -> Iterator[Figure]:
    """Those whose truth is neither NULL nor zero, since an error is a share of it."""
    by_key = {row[:keys]: row for row in answer}
    for row in truth:
        for true, shown in zip(row[keys:], by_key.get(row[:keys], [None] * len(row))[keys:], strict=True):
            if true:
                yield Figure(row[:keys], _number(true), None if shown is None else _number(shown))


def _number(value: Any) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


def score(analyst: psycopg.Connection, direct: psycopg.Connection, asked: Sequence[Statement]) -> str:
    """Prints each statement's result, and returns the summary."""
    useful, answered, shown, misleading = 0.0, 0, 0, 0
    for title, keys, sql in asked:
        truth = direct.execute(sql).fetchall()
        try:
            found = list(figures(truth, analyst.execute(sql).fetchall(), keys))
        except psycopg.Error as error:
            click.echo(f"{'refused':>23}  {title}: {error.diag.message_primary} ({error.sqlstate})")
            continue
        good = sum(each.is_within(GOOD) for each in found) / len(found)
        present = sum(each.shown is not None for each in found)
        click.echo(f"{good:4.0%} good, {present:3}/{len(found):<3} shown  {title}")
        for each in (each for each in found if each.is_misleading):
            misleading += 1
            click.echo(f"{'misleading':>24}  {each.shown:g} for {each.true:g} {' '.join(map(str, each.key))}")
        useful, answered, shown = useful + good, answered + 1, shown + present
    return (
        f"{useful:.1f} useful answers of {len(asked)} statements, {answered} answered. "
        f"{misleading} of {shown:,} figures shown are misleading ({misleading / max(1, shown):.2%})."
    )


@click.command(help=__doc__)
@click.option("--epsilon", default="0.5", show_default=True, help="Of each statement.")
@click.option("--only", default="", help="Ask just the statements whose title matches this pattern.")
def main(epsilon: str, only: str) -> None:
    asked = [each for each in statements() if re.search(only, each.title)]
    budget = str(20_000 * Decimal(epsilon))  # So that it never runs out.
    with (
        run_source_server(fsync="off", timezone="UTC") as server,
        deploy(server, budget) as shop,
    ):
        shop.steward.execute(DATA.read_text())
        with shop.serving(), shop.connect(shop.create_analyst(budget), epsilon) as analyst:
            analyst.execute("SET timezone = 'UTC'")
            click.echo(score(analyst, shop.steward, asked))


if __name__ == "__main__":
    main()
