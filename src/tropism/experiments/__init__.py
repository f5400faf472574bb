"""From one run to a result: reports, comparisons, tuning and export."""
