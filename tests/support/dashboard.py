"""Refresh the events' dashboard each morning, with the true figures beside it."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

from psycopg.rows import dict_row

from support.clock import set_clock
from support.events import CHARTS, FIRST_DAY, KEYS, WINDOW, arrive, create_events, midnight

MORNING = timedelta(hours=9)


@dataclass
class Record:
    days: int = 0
    errors: list[float] = field(default_factory=list)  # Of each figure, the first time that it is shown.
    hidden: Counter[str] = field(default_factory=Counter)  # By chart.
    restated: int = 0
    spent: float = 0  # Of the budget, or of its fullest period.

    @property
    def median_error(self):
        return statistics.median(self.errors)

    def __str__(self):
        hidden = self.hidden.total()
        return (
            f"{self.days} days, for {self.spent:.0%} of the budget, with a median error of "
            f"{self.median_error:.1%}. Of {len(self.errors) + hidden:,} figures, {hidden:,} were "
            f"hidden and {self.restated:,} restated."
        )


def planned_settings(steward, days, people):
    plan = """
        SELECT default_epsilon, first_epsilon, target_error, round_times, refresh
        FROM pgveil.plan(1, charts => 12, refresh => '1 day', days => %s,
                         people => %s, groups => %s::int[])"""
    return steward.cursor(row_factory=dict_row).execute(plan, [days, people, [*KEYS.values()]]).fetchone()


def run_dashboard(site, days, budget_period=None, charts=CHARTS, joining=685, planned_days=None):
    """As the manual has it: with the settings of pgveil.plan, and its `first_epsilon` for the first load."""
    create_events(site.steward, days, joining)
    if budget_period:
        site.steward.execute("SELECT pgveil.configure('budget_period', %s)", [budget_period])
    settings = planned_settings(site.steward, planned_days or days, 10.2 * joining)
    name, record, shown = site.create_analyst(4), Record(), {}

    def configure(setting, value):
        site.steward.execute("SELECT pgveil.configure_analyst(%s, %s, %s::text)", [name, setting, value])

    for setting in ("target_error", "round_times", "refresh"):
        configure(setting, settings[setting])
    with site.serving(), site.connect(name, options="-c TimeZone=UTC") as analyst:
        for number in range(days):
            if number < 2:
                configure("max_epsilon", settings["default_epsilon" if number else "first_epsilon"])
            today = FIRST_DAY + timedelta(number)
            set_clock(site.steward, now := midnight(today) + MORNING)
            new = (midnight(today) - (timedelta(1) if number else WINDOW), midnight(today))
            for chart in charts:
                answer = {(chart, *row[:-1]): row[-1] for row in analyst.execute(chart, [now - WINDOW, now])}
                record.restated += sum(shown.setdefault(key, value) != value for key, value in answer.items())
                for *key, true in site.steward.execute(chart, new):
                    if (value := answer.get((chart, *key))) is None:
                        record.hidden[chart] += 1
                    else:
                        record.errors.append(abs(float(value / true) - 1))
            arrive(site.steward, today)
            record.days += 1
        record.spent = (
            1 - float(analyst.execute("SELECT percent_left FROM pgveil.my_budget").fetchone()[0]) / 100
        )
    return record
