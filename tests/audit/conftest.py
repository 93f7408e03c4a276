def pytest_terminal_summary(terminalreporter):
    """Print what tests recorded. Reports carry it, also from parallel workers."""
    reports = [each for outcome in ("passed", "failed") for each in terminalreporter.getreports(outcome)]
    recorded = [each for report in reports for each in report.user_properties]
    for title, name in (
        ("Skipped queries", "skipped"),
        ("Queries that caught each planted fault", "caught"),
    ):
        if lines := [line for key, lines in recorded if key == name for line in lines]:
            terminalreporter.section(title)
            terminalreporter.line("\n".join(lines))
    if rows := [row for name, row in recorded if name == "finding"]:
        terminalreporter.section("Lower bounds on the privacy loss of one answer")
        _print_table(terminalreporter, rows)


def _print_table(terminalreporter, rows):
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    for cells in (widths, ("-" * width for width in widths.values()), *(row.values() for row in rows)):
        terminalreporter.line(f"| {' | '.join(map(str.ljust, cells, widths.values()))} |")
