"""Whether the groups that are shown may stand for all. It reads only noisy and public values."""

from typing import NamedTuple

from pgveil.accountant.measurements import NoisyRelease
from pgveil.model.errors import Unsupported
from pgveil.model.reliance import Need, Reliance, Use

# The share of people that may be in withheld groups. With negligible noise, answers are held to more.
_TOLERATED = {Need.BLANKS: 1.0, Need.MOST: 0.5, Need.WHOLE: 0.05, Need.PARTS: 0.01}
_TOLERATED_WITHOUT_NOISE = {Need.WHOLE: 0.01}

_CLEARLY = 3  # In σ: a share is refused for being clearly too large,
_POSSIBLY = 2  # or for possibly being most of the people.
_SURELY = 5

_REMEDIES = {
    Use.TOTALS: "Take the total from the rows themselves, with ROLLUP or a subquery without GROUP BY.",
    Use.RANKS: "Rank coarser groups, the largest first, or only ORDER BY at the very end.",
    Use.COUNTS: "Aggregate the rows themselves: count(DISTINCT x) is the number of groups, and "
    "sum(y) / count(DISTINCT x) their average. For a moving average, divide a window's sum by its length.",
    Use.FILTERS: "Compare the person's key, join a public table, or list the values. "
    "Or take the largest groups, with ORDER BY count(*) DESC LIMIT n.",
    Use.LOOKS_UP: "Each group must be large enough to be shown. Use a coarser key, or none.",
    Use.LOOKS_ACROSS: "A group that is not shown may only be small. Give the subquery no table or condition "
    "that the query around it lacks, and put such conditions in its aggregate's FILTER.",
    Use.LISTS: "Each group must be large enough to be shown. Ask for fewer and coarser rows.",
    Use.NEGATES: "A group that is not shown may only be small. Compare the person's key, "
    "or ask for the groups that are present.",
    Use.FILLS: "A group that is not shown may only be small. Leave it NULL, or use coarser groups.",
    Use.EQUATES: "Compare with a range around it.",
}


class Coverage(NamedTuple):
    """In people. Someone in t groups counts 1/t in each."""

    shown: float
    withheld: float
    sigma: float

    @staticmethod
    def of(release: NoisyRelease) -> "Coverage | None":
        withheld = release.withheld
        return withheld and Coverage(release.people, withheld.value, withheld.sigma)

    @property
    def everyone(self) -> float:
        return max(1, self.shown + max(0, self.withheld))

    @property
    def is_clearly_partial(self) -> bool:
        return self.withheld > _CLEARLY * self.sigma

    def meets(self, need: Need, *, is_noise_negligible: bool) -> bool:
        share = _tolerated(need, is_noise_negligible)
        proves_nobody = self.withheld <= _SURELY * self.sigma < 0.5
        return (
            proves_nobody
            or share == 1
            or (
                share > 0
                and self.withheld - _CLEARLY * self.sigma <= share * self.everyone
                and self.withheld + _POSSIBLY * self.sigma <= self.everyone / 2
            )
        )


def check_possible(reliance: Reliance, *, is_noise_negligible: bool) -> None:
    """Before the charge: only negligible noise could prove that no group is withheld."""
    if reliance.need >= Need.EVERY_GROUP and not is_noise_negligible:
        why = "" if reliance.use is Use.EQUATES else ", and small groups may be withheld"
        raise Unsupported(
            f"the query {reliance.use.value}{why}", hint=_REMEDIES[reliance.use] + reliance.advice
        )


def check_met(reliance: Reliance, coverage: Coverage | None, *, is_noise_negligible: bool) -> None:
    if reliance.need is Need.NO_NOISE or coverage is None:
        return
    if not coverage.meets(reliance.need, is_noise_negligible=is_noise_negligible):
        found = "noise leaves it open how many people are in withheld ones"
        if coverage.is_clearly_partial:
            found = (
                f"about {percent(coverage.withheld / coverage.everyone)} of the people are in withheld ones"
            )
        raise Unsupported(
            f"the query {reliance.use.value}, and {found}",
            hint=f"{_REMEDIES[reliance.use]}{reliance.advice} The charge stays, but the groups are stored.",
        )


def describe_reliance(reliance: Reliance, *, is_noise_negligible: bool) -> str | None:
    """None if it cannot lead to a refusal after the charge."""
    share = _tolerated(reliance.need, is_noise_negligible)
    if reliance.need is Need.NO_NOISE or share == 1:
        return None
    who = f"over {percent(share)} of the people are" if share else "anyone is"
    return f"The query {reliance.use.value}, so it is refused if {who} in withheld groups."


def _tolerated(need: Need, is_noise_negligible: bool) -> float:
    return (_TOLERATED_WITHOUT_NOISE if is_noise_negligible else _TOLERATED).get(need, 0)


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
