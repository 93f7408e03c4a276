"""Which of a report's evidence bears on which rule. The rules are paraphrased."""

from pgveil.console.blocks import Paragraph, Section, table

_GDPR = [
    (
        "Art. 5(1)(c)",
        "Use no more personal data than the purpose needs.",
        "Declared tables: only these exist for analysts, without their hidden columns. Private ones give "
        "only noisy aggregates.",
        "Stating the purpose. The source database still holds all its data.",
    ),
    (
        "Art. 5(1)(f)",
        "Keep personal data secure against unauthorised processing.",
        "The guarantee, and whether budgets were kept.",
        "Every way to the data that does not pass through pgveil.",
    ),
    (
        "Art. 5(2)",
        "Be able to demonstrate that the principles are kept.",
        "Whether budgets were kept, the ledger check, and changes of policy.",
        "Lawfulness, purpose, accuracy and how long data is kept.",
    ),
    (
        "Art. 25(1)",
        "Build data protection into the means of processing.",
        "The guarantee: bounds, noise and budgets apply to every private answer.",
        "Choosing an ε, δ and least group that fit the risk.",
    ),
    (
        "Art. 25(2)",
        "By default, process and give access to only what is needed.",
        "Declared tables and analysts: a table is closed until it is declared.",
        "Whether public tables and published copies should be open.",
    ),
    (
        "Art. 30(1)",
        "Keep a record of processing activities.",
        "Analysts are the recipients, declared tables the data, and the policy a description of measures.",
        "The record itself: controller, purposes, kinds of people, transfers and time limits.",
    ),
    (
        "Art. 32(1)(b)",
        "Keep systems confidential, sound and available.",
        "Budgets for each analyst, alerts, and the ledger check.",
        "Security of hosts, encryption at rest, availability and backups.",
    ),
    (
        "Art. 32(1)(d)",
        "Test and assess the measures regularly.",
        "Alerts: running proxies keep testing their noise. Each report checks the ledger.",
        "Reviewing reports, and testing all other measures.",
    ),
]
_MLPS = [
    (
        "8.1.4.3 a)",
        "Audit every user's important actions, and security events.",
        "The ledger has each charge. The event log has refusals and changes of policy.",
        "Logins and free statements are only in the proxy's log. Direct access to the database is not "
        "recorded.",
    ),
    (
        "8.1.4.3 b)",
        "Record the date, time, user, kind of event and whether it succeeded.",
        "Charges and events have a time, user, address and kind. A refusal has its reason.",
        "The ledger does not say whether a statement failed after it was charged.",
    ),
    (
        "8.1.4.3 c)",
        "Protect audit records from deletion and change, and back them up.",
        "Both are append-only. The ledger is hash-chained: see the ledger check.",
        "Backups, and keeping the last hash elsewhere. The tables' owner can lift the protection.",
    ),
    (
        "8.1.4.3 d)",
        "Protect the audit process from unauthorised interruption.",
        "The guarantee: no private row is read until its charge is committed.",
        "Refusals are written a moment later, and a crash can lose the last ones.",
    ),
]


def section() -> Section:
    caveat = (
        "This is a guide to the evidence in this report. It is not legal advice and does not establish "
        "compliance. The rules are paraphrased from the GDPR, Regulation (EU) 2016/679, and from the "
        "security audit controls of China's MLPS 2.0, as GB/T 22239-2019 sets them for level 3."
    )
    rows = [(f"GDPR\n{rule}", *rest) for rule, *rest in _GDPR]
    rows += [(f"MLPS 2.0\n{rule}", *rest) for rule, *rest in _MLPS]
    columns = ["Rule", "It asks you to", "Evidence", "Not shown by this report"]
    return Section("GDPR and MLPS 2.0", [Paragraph(caveat), table(columns, rows)])
