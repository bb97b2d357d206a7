"""The paper's comparison of protections. `comparison.evaluate` runs it, `report.write_report` shows it."""
