"""An analyst who asks one yes-or-no question many times, with and without one person in the database."""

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


class Finding(NamedTuple):
    samples: int  # On each database.
    hits: tuple[int, int]  # Without the person, and with them.
    proven: Loss
    claimed: Loss

    @property
    def is_violation(self):
        return self.proven.exceeds(self.claimed)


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
            with self._target():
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
            return sum(self._connections[at].execute(sql).fetchall() == [(True,)] for _ in turns)

        with ThreadPoolExecutor(len(self._connections)) as pool:
            return sum(pool.map(ask, range(len(self._connections))))

    @contextmanager
    def _target(self):
        self._steward.execute(_ADD_TARGET)
        try:
            yield
        finally:
            self._steward.execute("DELETE FROM people WHERE id = 0")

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
