def pytest_terminal_summary(terminalreporter):
    """Print the rows that tests recorded as `finding`. Reports carry them, also from parallel workers."""
    reports = [each for outcome in ("passed", "failed") for each in terminalreporter.getreports(outcome)]
    rows = [row for report in reports for name, row in report.user_properties if name == "finding"]
    if not rows:
        return
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    terminalreporter.section("Lower bounds on the privacy loss of one answer")
    for cells in (widths, ("-" * width for width in widths.values()), *(row.values() for row in rows)):
        terminalreporter.line(f"| {' | '.join(map(str.ljust, cells, widths.values()))} |")
