"""A report's first pages: whether limits were kept, what that means for one person, and the terms it uses."""

from decimal import Decimal
from math import ceil

from pgveil.console.blocks import Block, Cell, Facts, Paragraph, Section, Tiles, Verdict, table
from pgveil.console.keeping import Account, Keeping
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import count, day, listing, moment, number, percent, period_length, setting

_TERMS = {
    "Analyst": "Someone who asks the database questions, called statements. The steward sets their rules.",
    "Noise": "A random amount added to every figure about people, so that no one person shows in it.",
    "Budget": (
        "Every answer tells a little about people, and that adds up. So an answer has a cost, which is "
        "charged to the analyst's budget and to the database's. The ledger lists the charges."
    ),
    "ε (epsilon)": (
        "How much answers can tell about any one person. Smaller is safer. At 0 they tell nothing. At 1 "
        "they can be 2.7 times as likely with that person's data as without it, and each further 1 "
        "multiplies that by 2.7 again. Budgets are stated in ε."
    ),
    "δ (delta)": "The small chance that the limit of ε fails. 1e-6 is one in a million.",
    "ρ (rho)": (
        "The unit in which the ledger counts costs. Unlike ε it can be added up, so every percentage of a "
        "budget is one of ρ. ε is worked out from it."
    ),
    "k": "The fewest people that a group must have, in an answer by group or in a published copy.",
    "NCP": "The normalised certainty penalty: how much detail a published copy has lost, from 0% to 100%.",
}


def opening(snapshot: Snapshot, period: Period, keeping: Keeping, check: Row, promise: Decimal) -> Section:
    """It has no symbol, since none has been explained yet. `promise` is the ε that limits assured."""
    blocks: list[Block] = [_verdict(snapshot, period, keeping, check)]
    if period.until > snapshot.now:
        text = f"This period has not ended. The report covers it up to {moment(snapshot.now)}."
        blocks.append(Paragraph(text, "warn"))
    if check.ok:
        (spent,) = snapshot.epsilons([snapshot.total(Period(until=period.until)).rho])
        if months := snapshot.limits.budget_months:
            blocks += map(Paragraph, _for_one_period(promise, spent, months))
        else:
            blocks += map(Paragraph, _for_one_person(promise, spent, snapshot.limits.delta))
    if outside := _outside_the_guarantee(snapshot, period):
        blocks.append(Paragraph(outside))
    return Section("In short", blocks)


def against_the_cap(snapshot: Snapshot, period: Period, keeping: Keeping) -> Decimal:
    """The ρ that the cap limits, at the period's end: the whole person's, or the fullest budget period's."""
    if months := snapshot.limits.budget_months:
        return keeping.database.by_period.fullest(months)
    return Decimal(snapshot.total(Period(until=period.until)).rho)


def _verdict(snapshot: Snapshot, period: Period, keeping: Keeping, check: Row) -> Verdict:
    if not check.ok:
        detail = (
            f"The ledger, which records what analysts were told, failed its check: {check.problem}. The "
            "figures below are from the ledger as it is now, without any cost that is impossible. Do not "
            "rely on them. Ledger check, below, says what to do."
        )
        return Verdict("Damaged: this report cannot show that limits were kept.", "bad", detail)
    accounts = {f"analyst {name}": own for name, own in keeping.analysts.items()}
    accounts["all analysts together"] = keeping.database
    if breaches := [_breach(who, own.breach) for who, own in accounts.items() if own.breach]:
        return Verdict("Not everyone stayed within their limits.", "bad", " ".join(breaches))
    if not keeping.charged:
        detail = "No new answer about people was paid for in this period."
    else:
        charges = count(snapshot.total(period).charges, "time")
        detail = (
            f"{count(len(keeping.analysts), 'analyst')} paid {charges} for answers about people, and none "
            "went past the privacy budget that they had at the time."
        )
    used = percent(_share_of_cap(snapshot, against_the_cap(snapshot, period, keeping)))
    where = f" for the fullest {period_length(months)}" if (months := snapshot.limits.budget_months) else ""
    detail += f" By the period's end, {used} of the whole database's budget{where} was used."
    detail += " The ledger is intact."
    return Verdict("Everyone stayed within their limits.", "good", detail)


def _breach(who: str, row: Row) -> str:
    how = ", when the steward entered spending that had happened elsewhere" if row.is_recorded else ""
    return f"The budget of {who} was passed on {day(row.at)}{how} (row {row.id} of the ledger)."


def _share_of_cap(snapshot: Snapshot, rho: Decimal) -> float:
    return float(rho / snapshot.rhos([snapshot.limits.total_epsilon], snapshot.limits.delta)[0])


def _for_one_person(limit: Decimal, spent: Decimal, delta: Decimal) -> list[str]:
    chance = f"1 in {int(1 / delta):,}" if Decimal("1e-15") <= delta <= Decimal("0.1") else setting(delta)
    meaning = (
        "What that means for one person: analysts saw no row of a private table, only figures about "
        "groups, with random noise added. Had any one person's data been left out, they could have seen "
        "the very same answers."
    )
    promise = (
        "The database's budget limits how far one person can sway the answers, even if all analysts pool "
        f"them. Apart from a chance of {chance}, they can be {_odds(limit)} times as likely with that "
        "person's data as without it. "
    )
    if limit <= 2:
        sure = ceil(100 / (1 + (-limit).exp()))
        promise += f"Whoever gave even odds that a person is in the data is now at most {sure}% sure."
    else:
        promise += (
            "That is a loose limit: by itself, it does not rule out that someone who aims the whole budget "
            "at one person learns about them."
        )
    if 0 < spent < limit:
        promise += (
            f" For what has been spent so far, the same figure is {_odds(spent)}. That is a gauge, and only "
            "the limit is a promise."
        )
    return [meaning, promise]


def _for_one_period(limit: Decimal, whole: Decimal, months: int) -> list[str]:
    unit = period_length(months)
    return [
        "What that means for one person: analysts saw no row of a private table, only figures about groups, "
        f"with random noise added. The steward has chosen a budget for each {unit} of the data. The answers "
        f"can be {_odds(limit)} times as likely with one person's rows of one {unit} as without them.",
        "That is weaker than a budget for the whole person, whose loss grows for as long as they are in the "
        f"data. For someone who was there throughout, the answers so far can be {_odds(whole)} times as "
        "likely with all of their data as without it. That is a gauge, and no limit holds it.",
    ]


def _odds(epsilon: Decimal) -> str:
    return f"up to {number(epsilon.exp())}" if epsilon < 14 else "over a million"


def _outside_the_guarantee(snapshot: Snapshot, period: Period) -> str:
    if not (copies := len(snapshot.publications(period))):
        return ""
    return (
        f"The steward has also published {copies:,} blurred {'copy' if copies == 1 else 'copies'} of private "
        "data, which this promise does not cover. See Published copies."
    )


def terms() -> Section:
    return Section("The words in this report", [Facts({term: Cell(text) for term, text in _TERMS.items()})])


def figures(snapshot: Snapshot, period: Period, check: Row, spent: Decimal) -> Section:
    """`spent` is the ρ that counts against the cap."""
    limits, within, so_far = (
        snapshot.limits,
        snapshot.total(period),
        snapshot.total(Period(until=period.until)),
    )
    epsilon_within, epsilon, whole = snapshot.epsilons([within.rho, spent, so_far.rho])
    share, cap = _share_of_cap(snapshot, spent), setting(limits.total_epsilon)
    tiles = {
        "Total ε": Cell(
            number(min(epsilon, limits.total_epsilon) if share <= 1 else epsilon),
            note=f"at δ = {setting(limits.delta)}, from the first charge to the period's end",
        ),
        "In this period": Cell(number(epsilon_within), note="ε of its charges, as a gauge"),
        "Charges": Cell(
            f"{within.charges:,}", note=f"and {sum(snapshot.refusals(period).values()):,} refused"
        ),
        "Ledger": Cell("Intact", "good") if check.ok else Cell("Damaged", "bad", note=check.problem),
    }
    text = f"By the period's end, analysts had used {percent(share)} of the database's budget of ε = {cap}. "
    if limits.budget_months:
        unit = period_length(limits.budget_months)
        tiles = {
            f"Fullest {unit}, ε": tiles.pop("Total ε"),
            "Whole person, ε": Cell(number(whole), note="for someone who was there throughout"),
            **tiles,
        }
        text += f"That is for the fullest {unit} of the data: each has a budget of its own. "
    if share > 1:
        text += "That is more than all of it: the budget was lowered, or spending from elsewhere was entered."
    elif percent(share) != percent(float(epsilon / limits.total_epsilon)):
        (allowed,) = snapshot.rhos([limits.total_epsilon], limits.delta)
        text += (
            f"The total of {number(epsilon)} out of {cap} looks like more, but ε rises fast with the first "
            f"answers and then ever more slowly. The share is that of ρ: {number(spent)} of "
            f"{number(allowed)}. For the same reason, the ε of periods, analysts or tables does not add up "
            "to the total."
        )
    blocks: list[Block] = [Tiles(tiles), Paragraph(text)]
    if free := sum(row.free for row in snapshot.answers(period)):
        reused = (
            f"Another {count(free, 'answer')} cost nothing, as {'it was' if free == 1 else 'they were'} "
            "made from what the same analyst had already paid for."
        )
        blocks.append(Paragraph(reused))
    if within.shared:
        shared = (
            f"The analysts' own totals come to more than the database's. {count(within.shared, 'charge')} "
            "in this period bought what another analyst had already been told, with the same noise. That "
            "counts for the analyst, to whom it is new, but not again for the database: nothing new has "
            "left it."
        )
        blocks.append(Paragraph(shared))
    return Section("What was spent", blocks)


def budgets(keeping: Keeping, check: Row) -> Section:
    def row(name: str, account: Account) -> list[Cell | str]:
        share, held = account.peak or (0, account.terms[-1])
        kept = Cell(f"No: row {account.breach.id}", "bad") if account.breach else Cell("Yes", "good")
        return [
            name,
            Cell(setting(held.epsilon), "number"),
            Cell(percent(share), share=min(1, share)),
            kept if check.ok else Cell("Unknown", "bad"),
        ]

    rows = [row("All together", keeping.database)] if keeping.database.peak else []
    rows += [row(name, account) for name, account in keeping.analysts.items()]
    listed = table(
        ["Analyst", "Budget ε then", "Most used", "Kept"], rows, "Nothing was charged in this period."
    )
    note = (
        "The most that each answer could cost was checked against the budgets of its own moment. Most used "
        "is the fullest that a budget was after a charge in this period, and counts earlier charges back "
        "to the budget's last renewal."
    )
    return Section("Were budgets kept?", [listed, Paragraph(note, "quiet")] if rows else [listed])


def guarantee(snapshot: Snapshot, promise: Decimal, least_groups: list[int]) -> Section:
    """`least_groups` are the values that k had while the period's charges were made."""
    others = sorted(set(least_groups))[1:]
    floor = f"no figure by group has depended on a group of fewer than {min(least_groups):,} people"
    if others:
        floor += f" (k was {listing(f'{k:,}' for k in others)} for part of the period)"
    months = snapshot.limits.budget_months
    unit = f"each person's rows in one {period_length(months)}" if months else "each person"
    paragraphs = [
        "Analysts never see rows of a private table. They get counts, sums and other aggregates about many "
        f"people, with noise, and {floor}. The most that an answer can cost is charged before the data is "
        "read, and what it did not need is given back.",
        f"The guarantee is differential privacy for {unit}, with ε = {setting(promise)} and δ = "
        f"{setting(snapshot.limits.delta)}. It holds whatever else analysts know. It is the limit that was "
        "set, not the amount that was spent: what is asked next, and what that costs, can depend on "
        "earlier answers. The spend shows how near the limit has come. Renewing an analyst's budget "
        "restores no privacy, and the database's never renews.",
        "It trusts the steward, the database and the proxy's host. It does not cover public tables, "
        "published copies, access that bypasses pgveil, a person who is recorded under two identities, or "
        "what response times may reveal. Facts about a whole population are meant to be learned.",
    ]
    if months:
        paragraphs.append(
            "A whole person, and what is known of them without a time, is covered only by the sum over all "
            "the periods in which they have rows."
        )
    return Section("The guarantee", [Paragraph(text) for text in paragraphs])
