"""Human-readable outputs: HTML reports, plots and model cards."""
