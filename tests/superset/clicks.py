"""Thirty uses of the dashboard's filter, and the statements that Superset sends for them.

`make test` replays them without Superset. test_clicks.py checks that they are what the real one sends.
"""

from dataclasses import dataclass, field
from statistics import median

# The departments that are chosen at each press of "Apply filters".
CLICKS = [
    # A look at one department after another.
    ["cardiology"],
    ["emergency"],
    ["general practice"],
    ["orthopedics"],
    # Adding to a choice, and taking from it.
    ["orthopedics", "emergency"],
    ["orthopedics", "emergency", "neurology"],
    ["emergency", "neurology"],
    ["neurology"],
    ["neurology", "psychiatry"],
    ["psychiatry"],
    ["oncology"],
    ["oncology", "pulmonology"],
    ["pulmonology"],
    ["pulmonology", "cardiology"],
    ["pulmonology", "cardiology", "endocrinology"],
    ["cardiology", "endocrinology"],
    ["endocrinology"],
    ["dermatology"],
    ["dermatology", "general practice"],
    ["dermatology", "general practice", "psychiatry"],
    # Going back, sometimes in another order.
    ["cardiology"],
    ["cardiology", "pulmonology"],
    ["cardiology", "pulmonology", "emergency"],
    ["cardiology", "pulmonology", "emergency", "oncology"],
    ["emergency", "oncology"],
    ["emergency"],
    ["emergency", "general practice"],
    ["general practice"],
    ["general practice", "endocrinology"],
    ["general practice", "endocrinology", "cardiology"],
]


_MOMENT = "TO_TIMESTAMP('{}-01-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')"
_IN_2024 = f"visited_at >= {_MOMENT.format(2024)} AND visited_at < {_MOMENT.format(2025)}"
_THREE_YEARS = f"visited_at >= {_MOMENT.format(2022)} AND visited_at < {_MOMENT.format(2025)}"
FILTER_VALUES = """
    SELECT department AS department FROM public.visits
    GROUP BY department ORDER BY department ASC LIMIT 1000"""


def statements(departments):
    """By chart. The last column of each is its figure."""
    chosen = f"department IN ({', '.join(map(repr, departments))}) AND" if departments else ""
    return {
        "Patients seen in 2024": f"""
            SELECT count(DISTINCT patient_id) AS "Patients" FROM public.visits
            WHERE {chosen} {_IN_2024} LIMIT 50000""",
        "Billed in 2024": f"""
            SELECT sum(cost) AS "Billed" FROM public.visits WHERE {chosen} {_IN_2024} LIMIT 50000""",
        "Visits by month": f"""
            SELECT DATE_TRUNC('month', visited_at) AS visited_at, COUNT(*) AS count FROM public.visits
            WHERE {chosen} {_THREE_YEARS}
            GROUP BY DATE_TRUNC('month', visited_at) ORDER BY count DESC LIMIT 10000""",
        "Commonest diagnoses": f"""
            SELECT diagnosis AS diagnosis, count(DISTINCT patient_id) AS "Patients" FROM public.visits
            WHERE {chosen} diagnosis IS NOT NULL GROUP BY diagnosis ORDER BY "Patients" DESC LIMIT 6""",
        "Top three departments": f"""
            SELECT DATE_TRUNC('quarter', visited_at) AS visited_at, department AS department,
                   COUNT(*) AS count
            FROM public.visits JOIN (SELECT department AS department__, COUNT(*) AS mme_inner__
                FROM public.visits WHERE {chosen} duration_minutes >= 10
                GROUP BY department ORDER BY mme_inner__ DESC LIMIT 3) AS series_limit
            ON department = department__ WHERE {chosen} duration_minutes >= 10
            GROUP BY DATE_TRUNC('quarter', visited_at), department ORDER BY count DESC LIMIT 10000""",
        "Visits by insurance and site": f"""
            SELECT site AS site, insurance AS insurance, COUNT(*) AS count
            FROM (SELECT v.visited_at, v.department, v.cost, p.insurance, c.kind AS site
                FROM visits v JOIN patients p ON p.id = v.patient_id JOIN clinics c ON c.id = v.clinic_id
            ) AS virtual_table
            WHERE {chosen} insurance IN ('public', 'employer', 'private')
            GROUP BY site, insurance ORDER BY count DESC LIMIT 10000""",
    }


@dataclass
class Score:
    """One chart's figures beside the true ones."""

    true_figures: int = 0
    errors: list = field(default_factory=list)  # Of those that are shown, as fractions of the truth.

    def add(self, rows, true_rows):
        shown = {row[:-1]: row[-1] for row in rows if row[-1] is not None}
        truth = {row[:-1]: float(row[-1]) for row in true_rows}
        self.true_figures += len(truth)
        self.errors += [abs(float(shown[key]) / true - 1) for key, true in truth.items() if key in shown]

    @property
    def shown(self):
        return len(self.errors) / self.true_figures

    @property
    def is_useful(self):
        return self.shown >= 0.75 and median(self.errors) <= 0.1

    def __str__(self):
        misleading = sum(error > 0.5 for error in self.errors)
        return (
            f"{self.shown:.0%} of {self.true_figures} figures shown, "
            f"median error {median(self.errors or [1]):.1%}, {misleading} off by more than half"
        )
