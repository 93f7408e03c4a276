"""Both searches on random tables, against definitions that are written out row by row."""

import itertools
from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np
import pytest

from pgveil.publisher import full_domain as full_domain_module
from pgveil.publisher import local as local_module
from pgveil.publisher.arrays import combine
from pgveil.publisher.criteria import Criteria, Distribution
from pgveil.publisher.domains import Ranges, Tree, ValueDictionary
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.frequencies import Contingency, FrequencySet
from pgveil.publisher.full_domain import full_domain
from pgveil.publisher.lattice import Lattice
from pgveil.publisher.local import local
from pgveil.publisher.summary import summarise


def distance(part, whole, ordered):
    own, expected = Counter(part), Counter(whole)
    gaps = [
        Fraction(own[value], len(part)) - Fraction(expected[value], len(whole)) for value in sorted(expected)
    ]
    if ordered:
        return sum(map(abs, itertools.accumulate(gaps))) / max(len(gaps) - 1, 1)
    return sum(map(abs, gaps)) / 2


def dense(values):
    return np.unique(values, return_inverse=True)[1]


def quietly(share):
    assert 0 <= share <= 1


class Case:
    """A skewed table with hierarchies, and a target, all drawn from the seed."""

    def __init__(self, seed, rows=150, columns=3):
        random = np.random.default_rng(seed)
        self.columns = [dense(random.geometric(random.uniform(0.15, 0.5), rows)) for _ in range(columns)]
        self.trees = [self._levels(random, column.max() + 1) for column in self.columns]
        self.secrets = dense(random.integers(random.choice([3, 40]), size=rows) + self.columns[0] // 3)
        self.owners = dense(random.geometric(0.03, rows)) if seed % 2 else np.arange(rows)
        self.k, self.l = int(random.integers(2, 7)), [None, 2, 3][seed % 3]
        self.ordered = bool(random.integers(2))
        self.t = [None, None, "0.25", "0.5"][random.integers(4)]
        self.allowance = int(random.choice([0, 0.05, 0.3]) * rows)

    @staticmethod
    def _levels(random, size):
        """Each value's label at each level. A label may stand at two levels, over different values."""
        levels, groups = [[f"v{value}" for value in range(size)]], random.permutation(size)
        for level in range(random.integers(3)):
            groups = groups // random.integers(2, 4)
            levels.append([f"v{group}" if level else f"g{group}" for group in groups])
        return [*levels, ["*"] * size]

    def search(self, method):
        domains = [Tree(ValueDictionary(levels[0], None), levels[1:-1]) for levels in self.trees]
        leaves = np.array(
            [domain.leaves[column] for domain, column in zip(domains, self.columns, strict=True)]
        )
        combination = combine(leaves)
        people, sensitive = (
            Contingency(np.arange(len(combination)), each, np.ones(len(combination), int)).regroup(
                combination
            )
            for each in (self.owners, self.secrets)
        )
        frequencies = FrequencySet(
            leaves[:, np.unique(combination, return_index=True)[1]],
            np.bincount(combination),
            people.at_most(self.k),
            sensitive,
        )
        source = Distribution(sensitive.shares(), self.ordered) if self.t else None
        criteria = Criteria(self.k, self.l, self.t and float(self.t), source)
        recoding = method(domains, frequencies, criteria, self.allowance, quietly)
        labelled = {
            row: recoding.labels[each] for row, each in enumerate(recoding.classes[combination]) if each >= 0
        }
        assert self.passing(labelled) == labelled
        assert len(combination) - len(labelled) <= self.allowance
        assert summarise(frequencies, recoding).ncp == pytest.approx(self.ncp(labelled))
        return labelled

    def passing(self, labelled, against=None):
        """The rows that stay when failing classes are suppressed, until t holds against the rest too."""
        classes = defaultdict(list)
        for row, labels in labelled.items():
            classes[labels].append(row)
        reference = list(self.secrets if against is None else self.secrets[against])
        kept = {
            row: labels
            for labels, rows in classes.items()
            if len(set(self.owners[rows])) >= self.k
            and len(set(self.secrets[rows])) >= (self.l or 0)
            and (
                not self.t or distance(list(self.secrets[rows]), reference, self.ordered) <= Fraction(self.t)
            )
            for row in rows
        }
        return kept if not kept or list(kept) == against else self.passing(kept, list(kept))

    def ncp(self, labelled):
        loss = 0
        for place, (levels, column) in enumerate(zip(self.trees, self.columns, strict=True)):
            covered = defaultdict(set)
            for level in levels:
                for value, label in enumerate(level):
                    covered[label].add(value)
            for row, value in enumerate(column):
                values = covered[labelled[row][place] if row in labelled else "*"]
                assert value in values
                loss += (len(values) > 1) * len(values) / len(levels[0])
        return loss / len(self.owners) / len(self.columns)

    def optimum(self):
        copies = (
            self.passing(
                {
                    row: tuple(map(list.__getitem__, point, values))
                    for row, values in enumerate(zip(*self.columns, strict=True))
                }
            )
            for point in itertools.product(*self.trees)
        )
        return min(self.ncp(copy) for copy in copies if len(self.owners) - len(copy) <= self.allowance)


@pytest.mark.parametrize("seed", range(30))
def test_full_domain_finds_what_trying_every_point_finds(seed):
    case = Case(seed)
    assert case.ncp(case.search(full_domain)) == pytest.approx(case.optimum())


def test_full_domain_visits_a_small_part_of_the_lattice(monkeypatch):
    case, visited, classes = Case(2, rows=400, columns=7), [], Lattice.classes
    monkeypatch.setattr(Lattice, "classes", lambda *given: visited.append(given[1]) or classes(*given))
    case.search(full_domain)
    assert 0 < len(visited) < np.prod([len(levels) for levels in case.trees]) / 4


def test_a_lattice_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(full_domain_module, "MOST_POINTS", 7)
    with pytest.raises(CannotPublish, match='method = "local"'):
        Case(0).search(full_domain)


@pytest.mark.parametrize("seed", range(12))
def test_local_recoding_meets_the_target_and_loses_less_than_full_domain(seed):
    case = Case(seed, rows=300)
    assert case.ncp(case.search(local)) < case.ncp(case.search(full_domain))


@pytest.mark.parametrize(("seed", "rows"), [(125, 150), (170, 40), (274, 12)])
def test_local_recoding_loses_no_more_than_full_domain_where_suppression_decides(seed, rows):
    case = Case(seed, rows, columns=1)
    assert case.ncp(case.search(local)) <= case.optimum()


@pytest.mark.parametrize("seed", range(6))
def test_a_table_that_is_searched_in_blocks_meets_the_target(seed, monkeypatch):
    monkeypatch.setattr(local_module, "_BLOCK", 150)
    monkeypatch.setattr(local_module, "_FULL_EFFORT", 1)
    case = Case(seed, rows=600, columns=6)
    assert case.ncp(case.search(local)) < case.ncp(case.search(full_domain))


def numbers(columns):
    values = [np.unique(column) for column in columns]
    domains = [Ranges(ValueDictionary(list(map(str, each)), each.astype(float))) for each in values]
    return domains, FrequencySet(
        np.array(list(map(dense, columns))), np.ones(len(columns[0]), int), None, None
    )


def test_ranges_lose_less_than_cuts_at_the_median():
    def median_cuts(points):
        widths = np.ptp(points, axis=0)
        if len(points) < 20:
            return widths.mean() * len(points)
        return sum(map(median_cuts, np.array_split(points[np.argsort(points[:, widths.argmax()])], 2)))

    columns = np.random.default_rng(0).lognormal(size=(3, 10 * 2**7))
    domains, frequencies = numbers(columns)
    ours = summarise(frequencies, local(domains, frequencies, Criteria(10), 0, quietly)).ncp
    assert ours < 0.9 * median_cuts(columns.T / np.ptp(columns, axis=1)) / len(frequencies)


def test_a_fine_hierarchy_gives_way_to_a_range():
    """Keeping every height would leave each class the whole span of ages."""
    ages, heights = np.arange(1000.0), np.random.default_rng(0).permutation(1000) % 100
    (ranges,), frequencies = numbers([ages])
    tree = Tree(
        ValueDictionary(list(map(str, range(100))), np.arange(100.0)), [[f"{n // 10}x" for n in range(100)]]
    )
    frequencies = FrequencySet(
        np.array([frequencies.leaves[0], tree.leaves[heights]]), frequencies.rows, None, None
    )
    assert summarise(frequencies, local([ranges, tree], frequencies, Criteria(10), 0, quietly)).ncp < 0.1


@pytest.mark.parametrize(("allowance", "labels"), [(0, ["1..1000"]), (1, ["1..5"])])
def test_an_outlier_is_suppressed_if_it_may_be(allowance, labels):
    recoding = local(*numbers([np.array([1, 2, 3, 4, 5, 1000])]), Criteria(5), allowance, quietly)
    assert [label for (label,) in recoding.labels] == labels
