"""Refresh twelve charts of the last 30 days each morning, through the wire, while events keep arriving.

They show active people, events and revenue by day, alone and by country, device or plan. The analyst has one
default budget, and the settings that pgveil.plan gives.
"""

import sys
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.dashboard import run_dashboard
from support.proxy import deploy
from support.source import run_source_server


@click.command(help=__doc__)
@click.option("--days", default=365, show_default=True)
@click.option("--budget-period", help="Such as '1 month'. By default the budget is for the whole person.")
def main(days: int, budget_period: str | None) -> None:
    with run_source_server(fsync="off", timezone="UTC") as server, deploy(server, 10) as site:
        click.echo(run_dashboard(site, days, budget_period, planned_days=max(365, days)))


if __name__ == "__main__":
    main()
