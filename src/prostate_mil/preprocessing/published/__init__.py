"""The preprocessing recipe that the published WSAttention-Prostate weights expect."""
