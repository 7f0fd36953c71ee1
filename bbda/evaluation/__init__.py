"""Whether a run worked: scores, the verdict, label-free checks, the review and the report."""
