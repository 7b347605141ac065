"""The checks that one case goes through. `judge.CASE_CHECKS` lists them in order."""
