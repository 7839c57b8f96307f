"""`segment`: a cohort's record, the three stages that predict, extract and tabulate each slide, and reading results."""
