"""Refresh the events' dashboard each morning, with the true figures beside it."""

import statistics
from dataclasses import dataclass, field
from datetime import timedelta

from support.clock import set_clock
from support.events import CHARTS, FIRST_DAY, WINDOW, arrive, create_events, midnight

MORNING = timedelta(hours=9)


@dataclass
class Record:
    days: int = 0
    errors: list[float] = field(default_factory=list)  # Of each figure, the first time that it is shown.
    hidden: int = 0
    restated: int = 0
    spent: float = 0  # Of the budget, or of its fullest period.

    @property
    def median_error(self):
        return statistics.median(self.errors)

    def __str__(self):
        return (
            f"{self.days} days, for {self.spent:.0%} of the budget, with a median error of "
            f"{self.median_error:.1%}. Of {len(self.errors) + self.hidden:,} figures, {self.hidden:,} were "
            f"hidden and {self.restated:,} restated."
        )


def run_dashboard(site, settings, days, charts=CHARTS, joining=685):
    """`settings` are the analyst's, and `first_epsilon` for the first load."""
    create_events(site.steward, days, joining)
    name, record, shown = site.create_analyst(4), Record(), {}
    for setting in settings.keys() - {"first_epsilon"}:
        site.steward.execute(
            "SELECT pgveil.configure_analyst(%s, %s, %s::text)", [name, setting, str(settings[setting])]
        )
    with site.serving(), site.connect(name, options="-c TimeZone=UTC") as analyst:
        analyst.execute(f"SET pgveil.epsilon = {settings['first_epsilon']}")
        analyst.execute(f"SET pgveil.target_error = {settings['target_error']}")
        for number in range(days):
            today = FIRST_DAY + timedelta(number)
            set_clock(site.steward, now := midnight(today) + MORNING)
            new = (midnight(today) - (timedelta(1) if number else WINDOW), midnight(today))
            for chart in charts:
                answer = {(chart, *row[:-1]): row[-1] for row in analyst.execute(chart, [now - WINDOW, now])}
                record.restated += sum(shown.setdefault(key, value) != value for key, value in answer.items())
                for *key, true in site.steward.execute(chart, new):
                    if (value := answer.get((chart, *key))) is None:
                        record.hidden += 1
                    else:
                        record.errors.append(abs(float(value / true) - 1))
            analyst.execute("RESET pgveil.epsilon; RESET pgveil.target_error")
            arrive(site.steward, today)
            record.days += 1
        record.spent = (
            1 - float(analyst.execute("SELECT percent_left FROM pgveil.my_budget").fetchone()[0]) / 100
        )
    return record
