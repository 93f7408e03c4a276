"""Compare the clinic with and without one person. Findings say, for each query that differs, what did."""

import re

from audit import launcher
from audit.clinic import joined_by, stored_in_order
from audit.replay import PLANS, planning, rows_reaching
from audit.replies import ask

LARGE_PERSON = "100,000 rows"
BAD_FROM_THE_START = ("unreadable", "impossible zones")


def suits(query, person):
    """Pairing a very large person's rows with each other would take hours."""
    return person != LARGE_PERSON or len(re.findall(r"\b(?:payments|doses|w\d+ t\d+)\b", query.sql)) <= 1


class Recording:
    """What the proxy sends to the source for each query, on the clinic that nobody has joined.

    Earlier noisy answers are part of a later release's statement, so they stay fixed, as in composition.
    """

    def __init__(self, clinic, queries, *faults):
        self.clinic, self.reads, self.errors = clinic, [], {}
        with launcher.serving(clinic, launcher.deaf_mechanisms, launcher.recording, *faults) as take_reads:
            # At a greater ε, a person's weight is spread by another rule.
            for query, reply in ask(clinic, queries, epsilon=400):
                reads = take_reads()
                if reply.error:
                    self.errors[query] = reply.error[1].partition("\n")[0]
                else:
                    assert bool(reads) == bool(reply.charges), f"a release was not recorded: {query}"
                    self.reads += [(query, read) for read in reads]
        self.rows = [rows_reaching(clinic.steward, *each) for each in self.reads]

    def changed_rows(self, person):
        """Requires: the person has joined."""
        findings = {}
        for (query, read), before in zip(self.reads, self.rows, strict=True):
            if suits(query, person):
                after = rows_reaching(self.clinic.steward, query, read)
                if change := after.changed_for_others(before):
                    findings[query] = change
        return findings

    def changed_rows_under_any_plan(self, order):
        findings, person = {}, "odd spellings"
        with joined_by(self.clinic, person), stored_in_order(self.clinic, order):
            for plan in PLANS:
                with planning(self.clinic.steward, plan):
                    findings |= {
                        query: f"{plan}: {what}" for query, what in self.changed_rows(person).items()
                    }
        return findings


def replies(clinic, queries):
    return dict(ask(clinic, queries, epsilon="1e14"))


def changed_replies(clinic, before, person):
    with joined_by(clinic, person):
        after = replies(clinic, before)
    findings, in_step = {}, True
    for query in before:
        old, new = before[query], after[query]
        if old != (new if in_step else new._replace(notices=old.notices)):
            findings[query] = f"{old}\n{new}"
        # Notices count down the budget, so they would all differ from here on.
        in_step &= (old.error, old.charges) == (new.error, new.charges)
    return findings


def late_failures(seen):
    """A value or a zone that is known to be bad must be refused before the charge. The source never fails."""
    return {
        query: reply.error
        for query, reply in seen.items()
        if reply.error
        and (reply.error[0] == "58000" or (reply.charges and query.family in BAD_FROM_THE_START))
    }
