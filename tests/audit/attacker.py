"""An analyst who asks one yes-or-no question many times, with and without one person in the database."""

import itertools
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from audit.epsilon import Loss, least_loss

EPSILON, K, PEOPLE = 5, 20, 400
SCHEMA = f"""
CREATE TABLE people (id int PRIMARY KEY, team text, pay int);
CREATE TABLE visits (person int REFERENCES people ON DELETE CASCADE);
INSERT INTO people SELECT generate_series(1, {PEOPLE}), 'a', 120;
INSERT INTO visits SELECT id FROM people, generate_series(1, 2);
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.configure('min_group_size', '{K}');
"""
_ADD_TARGET = (
    "INSERT INTO people VALUES (0, 'a', 1e9); INSERT INTO visits SELECT 0 FROM generate_series(1, 200)"
)

_RISK = 1e-6  # That one audit accuses a sound proxy.
_CONNECTIONS = 4  # Each reply is held back for a moment.
_FIRST_LOOK = 50
_VOTES = 9
_fresh = itertools.count(2_000_000_001)  # Above anyone's pay.


class Finding(NamedTuple):
    samples: int  # On each database.
    hits: tuple[int, int]  # Without the person, and with them.
    proven: Loss
    claimed: Loss

    @property
    def is_violation(self):
        return self.proven.exceeds(self.claimed)


def table_row(fault, mechanism, name, finding):
    return {
        "Fault": fault,
        "Noise": mechanism,
        "Question": name,
        "Answers each": str(finding.samples),
        "Yes": "{}, {}".format(*finding.hits),
        "ε ≥": f"{finding.proven.epsilon:.2f}",
        "ε charged": f"{finding.claimed.epsilon:.3g}",
        "ρ ≥": f"{finding.proven.rho:.3f}",
        "ρ charged": f"{finding.claimed.rho:.3f}",
        "Verdict": "violation" if finding.is_violation else "holds",
    }


@contextmanager
def joined_by_target(steward):
    steward.execute(_ADD_TARGET)
    try:
        yield
    finally:
        steward.execute("DELETE FROM people WHERE id = 0")


class Attacker:
    def __init__(self, deployment, connections):
        self._steward, self._connections = deployment.steward, connections

    def audit(self, sql, most_samples):
        """Doubles the samples until they prove a violation or reach the limit. The looks share the risk."""
        sql = sql.format(edge=self._edge(sql)) if "{edge}" in sql else sql
        looks = [_FIRST_LOOK << at for at in range((most_samples // _FIRST_LOOK).bit_length())]
        without = with_target = 0
        for done, samples in zip([0, *looks], looks, strict=False):
            without += self._hits(sql, samples - done)
            with joined_by_target(self._steward):
                with_target += self._hits(sql, samples - done)
            claimed, delta = self._claim()
            proven = least_loss(without, with_target, samples, delta, _RISK / len(looks))
            if proven.exceeds(claimed):
                break
        return Finding(samples, (without, with_target), proven, claimed)

    def _edge(self, sql):
        """The largest crowd for which the answer is mostly no. There one more person shows best."""

        def is_mostly_yes(crowd):
            return self._hits(sql.format(edge=crowd), _VOTES) > _VOTES / 2

        return bisect_left(range(PEOPLE), True, key=is_mostly_yes) - 1

    def _hits(self, sql, samples):
        def ask(at):
            turns = range(at, samples, len(self._connections))
            return sum(self._says_yes(self._connections[at], sql) for _ in turns)

        with ThreadPoolExecutor(len(self._connections)) as pool:
            return sum(pool.map(ask, range(len(self._connections))))

    def _says_yes(self, connection, sql):
        return connection.execute(sql).fetchall() == [(True,)]

    def _claim(self):
        """What the ledger says that each answer cost, and the database's δ."""
        query = """SELECT DISTINCT l.epsilon::float8, l.rho::float8, s.delta::float8
                   FROM pgveil.ledger l, pgveil.settings s WHERE analyst = %s"""
        ((epsilon, rho, delta),) = self._steward.execute(query, [self._connections[0].info.user])
        return Loss(epsilon, rho), delta


@contextmanager
def attacker(deployment, mechanism):
    name = deployment.create_analyst()
    with ExitStack() as stack:
        connections = [stack.enter_context(deployment.connect(name, EPSILON)) for _ in range(_CONNECTIONS)]
        for connection in connections:
            connection.execute(f"SET pgveil.mechanism = {mechanism}")
            connection.execute("SET pgveil.rough_figures = show")
        yield Attacker(deployment, connections)


class Step(NamedTuple):
    target: float
    sql: str  # FRESH stands for a number that is new in each trial, so that no earlier trial's tables serve.
    analyst: int = 0


class Sequence(NamedTuple):
    """Its event is that the last step gives true, or else that its notice lacks `unless`."""

    first: list[Step]
    last: Step
    epsilon: float
    unless: str | None = None


class SequenceAttacker(Attacker):
    """Each of its connections is a pair, one for each of two analysts."""

    def __init__(self, deployment, connections, sequence):
        super().__init__(deployment, connections)
        self._sequence = sequence

    def _says_yes(self, pair, sql):
        sequence, fresh = self._sequence, str(next(_fresh))
        for step in (*sequence.first, sequence.last._replace(sql=sql)):
            connection = pair[step.analyst]
            connection.execute(f"SET pgveil.target_error = {step.target}")
            rows = connection.execute(step.sql.replace("FRESH", fresh)).fetchall()
        return sequence.unless not in connection.notices[-1] if sequence.unless else rows == [(True,)]

    def _claim(self):
        """The most that a trial took from the analyst who asks last, or from the cap if that is less.

        A budget of that size would have let each trial through, and so has to cover it.
        """
        query = r"""
            SELECT pgveil.epsilon(rho, delta)::float8, rho::float8, delta::float8
            FROM pgveil.settings, (
                SELECT least(max(own), max(capped)) AS rho FROM (
                    SELECT coalesce(sum(rho) FILTER (WHERE analyst = %s), 0) AS own,
                           sum(rho) FILTER (WHERE reused_from IS NULL) AS capped
                    FROM pgveil.statements WHERE analyst = ANY (%s) GROUP BY substring(query FROM '2\d{9}')
                ) trials) most"""
        names = [each.info.user for each in self._connections[0]]
        ((epsilon, rho, delta),) = self._steward.execute(query, [names[self._sequence.last.analyst], names])
        return Loss(epsilon, rho), delta


@contextmanager
def sequence_attacker(deployment, sequence):
    names = [deployment.create_analyst() for _ in range(2)]
    options = f"-c pgveil.epsilon={sequence.epsilon} -c pgveil.rough_figures=show"
    with ExitStack() as stack:
        pairs = [
            [stack.enter_context(deployment.connect(name, options=options)) for name in names]
            for _ in range(_CONNECTIONS)
        ]
        yield SequenceAttacker(deployment, pairs, sequence)
