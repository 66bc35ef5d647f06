"""The table of ratios that ends a timed run."""


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    races = [value for report in reports for key, value in report.user_properties if key == "race"]
    if not races:
        return
    width = max(len(race["case"]) for race in races)
    terminalreporter.section("peer's time over fastml's, worst first")
    terminalreporter.line(
        f"{'case':<{width}} {'fastml ms':>11} {'sklearn':>9} {'fastest':>9} {'loss gap':>9}  peer"
    )
    for race in sorted(races, key=lambda race: race["rival_seconds"] / race["seconds"]):
        seconds = race["seconds"]
        terminalreporter.line(
            f"{race['case']:<{width}} {seconds * 1e3:11.3f} {race['sklearn'] / seconds:8.1f}x "
            f"{race['rival_seconds'] / seconds:8.1f}x {race['gap']:9.1e}  {race['rival']}"
        )
