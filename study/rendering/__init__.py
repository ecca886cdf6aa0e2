"""From numbers to tables, figures and verdicts. Nothing here makes a run."""
